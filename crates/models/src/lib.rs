//! IceVAE, a causal 3D autoencoder, and its sea-ice dataset
