"""Item-to-item tables, and the network that ranks their candidates."""
