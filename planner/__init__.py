"""Finds the fastest tactic for each projection by measuring, and remembers it."""

if __name__ != "specialized_decode.planner":
    raise ImportError(
        "import this folder as specialized_decode.planner; under another name it would load twice"
    )
