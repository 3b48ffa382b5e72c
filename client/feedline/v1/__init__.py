"""The messages of the gRPC contract, generated from proto/ by `make proto`."""
