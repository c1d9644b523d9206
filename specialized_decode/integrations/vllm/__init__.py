"""The plug-in's side in vLLM."""
