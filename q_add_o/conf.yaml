model:
  name: model
  operator:
    input_data:
      type: Input
      output:
        input_ids:0:
          dtype: int32
          shape:
          - -1
          - -1
        attention_mask:0:
          dtype: int32
          shape:
          - -1
          - -1
        token_type_ids:0:
          dtype: int32
          shape:
          - -1
          - -1
        block.weight:0:
          dtype: fp32
          shape:
          - 2
          - 32
          location:
          - 0
          - 256
        block.weight_1:0:
          dtype: fp32
          shape:
          - 64
          - 32
          location:
          - 256
          - 8192
        block.weight_2:0:
          dtype: fp32
          shape:
          - 60
          - 32
          location:
          - 8448
          - 7680
        block.weight_3:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 16128
          - 128
        block.bias:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 16256
          - 128
        /block/op13.norm_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 16384
          - 4
        /block/op13.norm_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 16448
          - 4
        block.weight_4:0:
          dtype: s8
          shape:
          - 32
          - 32
          location:
          - 16512
          - 1024
        /block/op15.linear_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 17536
          - 4
        /block/op15.linear_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 17600
          - 4
        /block/op15.linear.weight_min:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 17664
          - 128
        /block/op15.linear.weight_max:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 17792
          - 128
        /block/op15.linear_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 17920
          - 4
        /block/op15.linear_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 17984
          - 4
        block.bias_1:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 18048
          - 128
        block.weight_5:0:
          dtype: s8
          shape:
          - 32
          - 32
          location:
          - 18176
          - 1024
        /block/op16.linear_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 19200
          - 4
        /block/op16.linear_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 19264
          - 4
        /block/op16.linear.weight_min:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 19328
          - 128
        /block/op16.linear.weight_max:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 19456
          - 128
        /block/op16.linear_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 19584
          - 4
        /block/op16.linear_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 19648
          - 4
        block.bias_2:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 19712
          - 128
        block.weight_6:0:
          dtype: s8
          shape:
          - 32
          - 32
          location:
          - 19840
          - 1024
        /block/op17.linear_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 20864
          - 4
        /block/op17.linear_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 20928
          - 4
        /block/op17.linear.weight_min:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 20992
          - 128
        /block/op17.linear.weight_max:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 21120
          - 128
        /block/op17.linear_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 21248
          - 4
        /block/op17.linear_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 21312
          - 4
        block.bias_3:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 21376
          - 128
        /block/op20.attention_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 21504
          - 4
        /block/op20.attention_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 21568
          - 4
        /block/op20.attention_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 21632
          - 4
        /block/op20.attention_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 21696
          - 4
        /block/op20.attention_min_2:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 21760
          - 4
        /block/op20.attention_max_2:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 21824
          - 4
        /block/op20.attention_min_3:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 21888
          - 4
        /block/op20.attention_max_3:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 21952
          - 4
        block.weight_7:0:
          dtype: s8
          shape:
          - 32
          - 32
          location:
          - 22016
          - 1024
        /block/op21.linear_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 23040
          - 4
        /block/op21.linear_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 23104
          - 4
        /block/op21.linear.weight_min:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 23168
          - 128
        /block/op21.linear.weight_max:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 23296
          - 128
        /block/op21.linear_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 23424
          - 4
        /block/op21.linear_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 23488
          - 4
        block.bias_4:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 23552
          - 128
        block.weight_8:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 23680
          - 128
        block.bias_5:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 23808
          - 128
        /block/op22.norm_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 23936
          - 4
        /block/op22.norm_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 24000
          - 4
        block.weight_9:0:
          dtype: s8
          shape:
          - 32
          - 64
          location:
          - 24064
          - 2048
        /block/op24.linear_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 26112
          - 4
        /block/op24.linear_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 26176
          - 4
        /block/op24.linear.weight_min:0:
          dtype: fp32
          shape:
          - 64
          location:
          - 26240
          - 256
        /block/op24.linear.weight_max:0:
          dtype: fp32
          shape:
          - 64
          location:
          - 26496
          - 256
        /block/op24.linear_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 26752
          - 4
        /block/op24.linear_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 26816
          - 4
        block.bias_6:0:
          dtype: fp32
          shape:
          - 64
          location:
          - 26880
          - 256
        block.weight_10:0:
          dtype: s8
          shape:
          - 64
          - 32
          location:
          - 27136
          - 2048
        /block/op25.linear_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 29184
          - 4
        /block/op25.linear_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 29248
          - 4
        /block/op25.linear.weight_min:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 29312
          - 128
        /block/op25.linear.weight_max:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 29440
          - 128
        /block/op25.linear_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 29568
          - 4
        /block/op25.linear_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 29632
          - 4
        block.bias_7:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 29696
          - 128
        block.weight_11:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 29824
          - 128
        block.bias_8:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 29952
          - 128
        /block/op29.reshape.column:0:
          dtype: s32
          shape:
          - 1
          location:
          - 30080
          - 4
        /block/op29.reshape_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 30144
          - 4
        /block/op29.reshape_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 30208
          - 4
        block.weight_12:0:
          dtype: s8
          shape:
          - 32
          - 32
          location:
          - 30272
          - 1024
        /block/op31.linear_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 31296
          - 4
        /block/op31.linear_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 31360
          - 4
        /block/op31.linear.weight_min:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 31424
          - 128
        /block/op31.linear.weight_max:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 31552
          - 128
        /block/op31.linear_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 31680
          - 4
        /block/op31.linear_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 31744
          - 4
        block.bias_9:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 31808
          - 128
        block.weight_13:0:
          dtype: s8
          shape:
          - 32
          - 3
          location:
          - 31936
          - 96
        /block/op32.linear_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 32064
          - 4
        /block/op32.linear_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 32128
          - 4
        /block/op32.linear.weight_min:0:
          dtype: fp32
          shape:
          - 3
          location:
          - 32192
          - 12
        /block/op32.linear.weight_max:0:
          dtype: fp32
          shape:
          - 3
          location:
          - 32256
          - 12
        /block/op32.linear_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 32320
          - 4
        /block/op32.linear_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 32384
          - 4
        block.bias_10:0:
          dtype: fp32
          shape:
          - 3
          location:
          - 32448
          - 12
    /block/Reshape:
      type: Reshape
      input:
        token_type_ids:0: {}
      output:
        /block/Reshape:0: {}
      attr:
        dst_shape: -1
    /block/Gather:
      type: Gather
      input:
        /block/Reshape:0: {}
        block.weight:0: {}
      output:
        /block/Gather:0: {}
      attr:
        axis: 0
        batch_dims: 0
    /block/Reshape_1:
      type: Reshape
      input:
        block.weight_1:0: {}
        input_ids:0: {}
      output:
        /block/Reshape_1:0: {}
      attr:
        dst_shape: 1,-1,32
        dims: 1
    /block/Reshape_2:
      type: Reshape
      input:
        /block/Gather:0: {}
        input_ids:0: {}
      output:
        /block/Reshape_2:0: {}
      attr:
        dst_shape: -1,-1,32
        dims: 0,1
    /block/BinaryAdd:
      type: BinaryAdd
      input:
        /block/Reshape_2:0: {}
        /block/Reshape_1:0: {}
      output:
        /block/BinaryAdd:0: {}
    /block/Reshape_3:
      type: Reshape
      input:
        /block/BinaryAdd:0: {}
      output:
        /block/Reshape_3:0: {}
      attr:
        dst_shape: -1,32
    /block/Reshape_4:
      type: Reshape
      input:
        input_ids:0: {}
      output:
        /block/Reshape_4:0: {}
      attr:
        dst_shape: -1
    /block/Gather_1:
      type: Gather
      input:
        /block/Reshape_4:0: {}
        block.weight_2:0: {}
      output:
        /block/Gather_1:0: {}
      attr:
        axis: 0
        batch_dims: 0
    /block/BinaryAdd_1:
      type: BinaryAdd
      input:
        /block/Reshape_3:0: {}
        /block/Gather_1:0: {}
      output:
        /block/BinaryAdd_1:0: {}
    /block/LayerNorm:
      type: LayerNorm
      input:
        /block/BinaryAdd_1:0: {}
        block.weight_3:0: {}
        block.bias:0: {}
      output:
        /block/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    padding_sequence:
      type: PaddingSequence
      input:
        attention_mask:0: {}
      output:
        padding_sequence:0: {}
      attr:
        dst_shape: -1,4,0,-1
        dims: 1
    /block/Quantize:
      type: Quantize
      input:
        /block/LayerNorm:0: {}
        /block/op13.norm_min:0: {}
        /block/op13.norm_max:0: {}
      output:
        /block/Quantize:0: {}
      attr:
        output_dtype: u8
    /block/InnerProduct:
      type: InnerProduct
      input:
        /block/Quantize:0: {}
        block.weight_4:0: {}
        block.bias_1:0: {}
        /block/op15.linear_min:0: {}
        /block/op15.linear_max:0: {}
        /block/op15.linear.weight_min:0: {}
        /block/op15.linear.weight_max:0: {}
        /block/op15.linear_min_1:0: {}
        /block/op15.linear_max_1:0: {}
        input_ids:0: {}
      output:
        /block/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,4,8
        reshape_dims: '0'
    /block/InnerProduct_1:
      type: InnerProduct
      input:
        /block/Quantize:0: {}
        block.weight_5:0: {}
        block.bias_2:0: {}
        /block/op16.linear_min:0: {}
        /block/op16.linear_max:0: {}
        /block/op16.linear.weight_min:0: {}
        /block/op16.linear.weight_max:0: {}
        /block/op16.linear_min_1:0: {}
        /block/op16.linear_max_1:0: {}
        input_ids:0: {}
      output:
        /block/InnerProduct_1:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,4,8
        reshape_dims: '0'
    /block/InnerProduct_2:
      type: InnerProduct
      input:
        /block/Quantize:0: {}
        block.weight_6:0: {}
        block.bias_3:0: {}
        /block/op17.linear_min:0: {}
        /block/op17.linear_max:0: {}
        /block/op17.linear.weight_min:0: {}
        /block/op17.linear.weight_max:0: {}
        /block/op17.linear_min_1:0: {}
        /block/op17.linear_max_1:0: {}
        input_ids:0: {}
      output:
        /block/InnerProduct_2:0: {}
      attr:
        src1_perm: 1,0
        output_dtype: s8
        reshape: -1,-1,4,8
        reshape_dims: '0'
    /block/Matmul:
      type: Matmul
      input:
        /block/InnerProduct:0: {}
        /block/InnerProduct_1:0: {}
        padding_sequence:0: {}
      output:
        /block/Matmul:0: {}
      attr:
        src0_perm: 0,2,1,3
        src1_perm: 0,2,3,1
        output_scale: 0.35
        format_any: false
        append_op: binary_add
    /block/Softmax:
      type: Softmax
      input:
        /block/Matmul:0: {}
        /block/op20.attention_min:0: {}
        /block/op20.attention_max:0: {}
      output:
        /block/Softmax:0: {}
      attr:
        output_dtype: u8
    /block/Matmul_1:
      type: Matmul
      input:
        /block/Softmax:0: {}
        /block/InnerProduct_2:0: {}
        /block/op20.attention_min_1:0: {}
        /block/op20.attention_max_1:0: {}
        /block/op20.attention_min_2:0: {}
        /block/op20.attention_max_2:0: {}
        /block/op20.attention_min_3:0: {}
        /block/op20.attention_max_3:0: {}
      output:
        /block/Matmul_1:0: {}
      attr:
        src1_perm: 0,2,1,3
        dst_perm: 0,2,1,3
        output_dtype: u8
        reshape: -1,32
    /block/InnerProduct_3:
      type: InnerProduct
      input:
        /block/Matmul_1:0: {}
        block.weight_7:0: {}
        block.bias_4:0: {}
        /block/LayerNorm:0: {}
        /block/op21.linear_min:0: {}
        /block/op21.linear_max:0: {}
        /block/op21.linear.weight_min:0: {}
        /block/op21.linear.weight_max:0: {}
        /block/op21.linear_min_1:0: {}
        /block/op21.linear_max_1:0: {}
      output:
        /block/InnerProduct_3:0: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /block/LayerNorm_1:
      type: LayerNorm
      input:
        /block/InnerProduct_3:0: {}
        block.weight_8:0: {}
        block.bias_5:0: {}
      output:
        /block/LayerNorm_1:0: {}
      attr:
        epsilon: 1.0e-12
    /block/Quantize_1:
      type: Quantize
      input:
        /block/LayerNorm_1:0: {}
        /block/op22.norm_min:0: {}
        /block/op22.norm_max:0: {}
      output:
        /block/Quantize_1:0: {}
      attr:
        output_dtype: u8
    /block/InnerProduct_4:
      type: InnerProduct
      input:
        /block/Quantize_1:0: {}
        block.weight_9:0: {}
        block.bias_6:0: {}
        /block/op24.linear_min:0: {}
        /block/op24.linear_max:0: {}
        /block/op24.linear.weight_min:0: {}
        /block/op24.linear.weight_max:0: {}
        /block/op24.linear_min_1:0: {}
        /block/op24.linear_max_1:0: {}
      output:
        /block/InnerProduct_4:0: {}
      attr:
        src1_perm: 1,0
        append_op: gelu_tanh
        output_dtype: u8
    /block/InnerProduct_5:
      type: InnerProduct
      input:
        /block/InnerProduct_4:0: {}
        block.weight_10:0: {}
        block.bias_7:0: {}
        /block/LayerNorm_1:0: {}
        /block/op25.linear_min:0: {}
        /block/op25.linear_max:0: {}
        /block/op25.linear.weight_min:0: {}
        /block/op25.linear.weight_max:0: {}
        /block/op25.linear_min_1:0: {}
        /block/op25.linear_max_1:0: {}
      output:
        /block/InnerProduct_5:0: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /block/LayerNorm_2:
      type: LayerNorm
      input:
        /block/InnerProduct_5:0: {}
        block.weight_11:0: {}
        block.bias_8:0: {}
      output:
        /block/LayerNorm_2:0: {}
      attr:
        epsilon: 1.0e-12
    /block/Reshape_5:
      type: Reshape
      input:
        /block/LayerNorm_2:0: {}
        input_ids:0: {}
      output:
        /block/Reshape_5:0: {}
      attr:
        dst_shape: -1,-1,32
        dims: 0,1
    /block/Gather_2:
      type: Gather
      input:
        /block/op29.reshape.column:0: {}
        /block/Reshape_5:0: {}
      output:
        /block/Gather_2:0: {}
      attr:
        axis: 0
        batch_dims: 1
    /block/Reshape_6:
      type: Reshape
      input:
        /block/Gather_2:0: {}
      output:
        /block/Reshape_6:0: {}
      attr:
        dst_shape: -1,32
    /block/Quantize_2:
      type: Quantize
      input:
        /block/Reshape_6:0: {}
        /block/op29.reshape_min:0: {}
        /block/op29.reshape_max:0: {}
      output:
        /block/Quantize_2:0: {}
      attr:
        output_dtype: u8
    /block/InnerProduct_6:
      type: InnerProduct
      input:
        /block/Quantize_2:0: {}
        block.weight_12:0: {}
        block.bias_9:0: {}
        /block/op31.linear_min:0: {}
        /block/op31.linear_max:0: {}
        /block/op31.linear.weight_min:0: {}
        /block/op31.linear.weight_max:0: {}
        /block/op31.linear_min_1:0: {}
        /block/op31.linear_max_1:0: {}
      output:
        /block/InnerProduct_6:0: {}
      attr:
        src1_perm: 1,0
        append_op: tanh
        output_dtype: u8
    /block/InnerProduct_7:
      type: InnerProduct
      input:
        /block/InnerProduct_6:0: {}
        block.weight_13:0: {}
        block.bias_10:0: {}
        /block/op32.linear_min:0: {}
        /block/op32.linear_max:0: {}
        /block/op32.linear.weight_min:0: {}
        /block/op32.linear.weight_max:0: {}
        /block/op32.linear_min_1:0: {}
        /block/op32.linear_max_1:0: {}
      output:
        /block/InnerProduct_7:0: {}
      attr:
        src1_perm: 1,0
    y:
      type: Reshape
      input:
        /block/InnerProduct_7:0: {}
        input_ids:0: {}
      output:
        y:0: {}
      attr:
        dst_shape: -1,3
        dims: '0'
    output_data:
      type: Output
      input:
        y:0: {}
