"""As `sitecustomize`, gives onnxruntime a CUDA provider that fails in the way FAULT says.

The sessions are real ones on the CPU. The providers that each was asked for go to the file ASKED.
"""

import os
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
FAULT = os.environ["FAULT"]
ERROR = (
    "[ONNXRuntimeError] : 11 : EP_FAIL : /src/cuda_call.cc:123 CudaCall(ERRTYPE) "
    "CUDNN failure 4000: CUDNN_STATUS_INTERNAL_ERROR ; GPU=0 ; expr=cudnnSetStream(handle);"
)


class Session(onnxruntime.InferenceSession):
    def __init__(self, path, options, providers, **more):
        with Path(os.environ["ASKED"]).open("a") as asked:
            print(*providers, file=asked)
        self.on_gpu, self.runs = CUDA in providers and FAULT != "libraries", 0
        if self.on_gpu and FAULT == "load":
            raise RuntimeError(ERROR)
        super().__init__(path, options, [CPU], **more)

    def get_providers(self):
        return [CUDA, CPU] if self.on_gpu else [CPU]

    def run(self, names, feed, options):
        self.runs += 1
        if self.runs == 2 and FAULT == "stall":
            while not options.terminate:
                time.sleep(0.01)
        if self.runs == 2 and self.on_gpu and FAULT == "run":
            raise RuntimeError(ERROR)
        if self.runs == 2 and ((self.on_gpu and FAULT == "crash") or FAULT == "crash anywhere"):
            os._exit(139)
        return super().run(names, feed, options)


onnxruntime.InferenceSession = Session
if FAULT != "absent":
    onnxruntime.get_available_providers = lambda: [CUDA, CPU]
