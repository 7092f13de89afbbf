"""Weights in and out: Hugging Face folders, and the checkpoints that a run goes on from.

huggingface  loads and saves a model, also one held in FP8 (`fp8_models`); `convert` needs none
names        the table of a folder's tensors, and where the model keeps each
folder       checks and reads a folder: `tensor_files`, FP8's `block_scales`, small `companions`
writing      makes a folder, of tensors that `gathering` has brought together
series       a run's checkpoints, each a `step_folder` that holds the `training_state` in `chunks`
ranks        has all ranks take a step of saving or resuming, and fail together
"""
