"""OpenCV's DNN module as the provider `opencv`."""

import numpy as np

from onnxval.runtimes import SimpleRuntime


class OpenCv(SimpleRuntime):
    precisions = ("f32",)

    def info(self):
        import cv2

        return {"device": "CPU", "opencv": cv2.__version__}

    def compile(self, model):
        import cv2

        net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
        outputs = [output.name for output in model.graph.output]

        def run(inputs):
            for name, array in inputs.items():
                net.setInput(array, name)
            return net.forward(outputs)

        return run
