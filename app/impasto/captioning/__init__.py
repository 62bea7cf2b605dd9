"""Writes captions and masks with ONNX models, in a child process. `job.start_job` is the way in."""
