"""The plug-in's side in SGLang."""
