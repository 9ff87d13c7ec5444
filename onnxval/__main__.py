from onnxval.cli import main

main(prog_name="onnxval")
