"""Plain torch twins of `kernels`, with the same stems and arguments.

They compute in FP32, or in FP64 if that is what they are given. They check the kernels, and run the model on
a CPU.
"""
