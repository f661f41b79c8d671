"""`idag export`: a finished run as one file that predicts without this library."""
