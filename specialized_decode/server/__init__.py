"""An OpenAI-compatible endpoint over a `Scheduler`. It needs the `serve` extra."""
