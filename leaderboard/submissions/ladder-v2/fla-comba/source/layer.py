from fla.layers import Comba
