"""One run: its options, its identity, its folder, and the commands that use them."""
