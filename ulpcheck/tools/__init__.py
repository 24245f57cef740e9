"""One module for each verb beside `verify`."""
