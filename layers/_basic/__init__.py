"""Dense layers, activations, losses, dropout, augmentation and batch normalisation."""
