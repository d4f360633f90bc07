"""What each consumer needs: export, compile, ONNX, Opacus and PT2E."""
