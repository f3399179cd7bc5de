"""The use cases, shared by the command line, the REST service and Python."""
