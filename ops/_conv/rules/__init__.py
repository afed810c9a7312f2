"""Where each method pays: a table per platform, which speaks of geometry alone."""
