"""Cases' histories, and the network that reads them."""
