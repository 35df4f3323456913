"""The public interface of the core."""
