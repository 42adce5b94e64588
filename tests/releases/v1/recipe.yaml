version: 1
base: int8
ranges: minmax
rules:
  - family: linear
    module: "*.layer.0.intermediate"
    weight: int4:group32:bfloat16
    rounding: gptq
  - family: linear
    module: ["*.layer.0.output.dense"]
    input: uint8:tensor:static
    smooth: false
  - family: linear
    module: "*.layer.1.intermediate"
    weight: mxfp4
    input: float8_e4m3:token
    mask: "2:4"
  - module: "*.layer.1.output.dense"
    weight: BFP[8|8]{16}(SN)
    input: SAME
  - module: classifier
    keep_float: true
