"""Use a trained run: continue a prompt, classify files, or export the network."""
