"""The checks that each rank of tests/integrations/test_distributed.py runs."""
