from fla.layers import MesaNet
