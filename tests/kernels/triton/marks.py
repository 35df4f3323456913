import pytest

REAL_CARD = pytest.mark.real_card(reason="it runs a Triton kernel")
GPU = [pytest.mark.gpu, REAL_CARD]
