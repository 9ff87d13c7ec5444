from onnxval.testing import assert_conforms


def test_opencv_conforms():
    assert_conforms("opencv")
