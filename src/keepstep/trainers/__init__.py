"""What the adapters for torch's trainer frameworks share. The loop is the framework's own."""
