"""One module for each wire. A front turns messages into requests, and results into replies."""
