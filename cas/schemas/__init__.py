"""The requests and the views that the command line, REST and Python share.

Their fields are public, through JSON and OpenAPI.
"""
