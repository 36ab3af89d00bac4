"""Two runs side by side: `gaugelab compare`."""
