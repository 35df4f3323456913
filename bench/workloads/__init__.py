"""What is benchmarked: the models, the cases, the baseline and the jobs that time them."""
