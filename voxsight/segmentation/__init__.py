"""3D segmentation."""
