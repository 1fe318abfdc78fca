"""Which requests a server takes, and how it holds up under them."""
