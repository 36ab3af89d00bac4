"""Many runs from one file: planning them, starting them, and listing their results."""
