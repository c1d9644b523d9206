"""What the commands do: load a model, time a layer, dump a step, read request files, check the machine."""
