"""gRPC and REST: translation to and from the jobs layer, and the process that serves both."""
