"""The checks that each rank of tests/test_distributed.py runs."""
