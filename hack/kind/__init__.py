"""A kind cluster for the end-to-end tests, on a machine that may have no container registry."""
