//! Trains and runs IceVAE, a 3D autoencoder of Arctic sea ice
