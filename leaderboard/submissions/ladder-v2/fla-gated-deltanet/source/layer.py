from fla.layers import GatedDeltaNet
