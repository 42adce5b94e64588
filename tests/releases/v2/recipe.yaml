version: 1
base: int4
rules:
- module: '*.mlp.*'
  family: linear
  weight: nf4
  rotate: false
- module: '*.q_proj'
  family: linear
  weight: nvfp4
- family: gelu
  coarse: false
