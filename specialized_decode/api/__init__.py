"""The public names. Each checks its arguments, and hands the work down."""
