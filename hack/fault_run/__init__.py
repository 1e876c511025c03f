"""The fault run behind hack/chaos. history, recorder and checker share no code with the product."""
