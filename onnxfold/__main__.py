"""`python -m onnxfold`."""

from onnxfold.cli import main

if __name__ == "__main__":
    main()
