"""`groundsteer run-batch`: requests from a file or an image directory, and a resumable file of results."""
