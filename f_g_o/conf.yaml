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
        token_type_ids:0:
          dtype: int32
          shape:
          - -1
          - -1
        attention_mask:0:
          dtype: int32
          shape:
          - -1
          - -1
        block.weight:0:
          dtype: fp32
          shape:
          - 60
          - 32
          location:
          - 0
          - 7680
        block.weight_1:0:
          dtype: fp32
          shape:
          - 2
          - 32
          location:
          - 7680
          - 256
        block.weight_2:0:
          dtype: fp32
          shape:
          - 64
          - 32
          location:
          - 7936
          - 8192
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
        block.weight_4:0:
          dtype: fp32
          shape:
          - 32
          - 32
          location:
          - 16384
          - 4096
        block.bias_1:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 20480
          - 128
        block.weight_5:0:
          dtype: fp32
          shape:
          - 32
          - 32
          location:
          - 20608
          - 4096
        block.bias_2:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 24704
          - 128
        block.weight_6:0:
          dtype: fp32
          shape:
          - 32
          - 32
          location:
          - 24832
          - 4096
        block.bias_3:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 28928
          - 128
        block.weight_7:0:
          dtype: fp32
          shape:
          - 32
          - 32
          location:
          - 29056
          - 4096
        block.bias_4:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 33152
          - 128
        block.weight_8:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 33280
          - 128
        block.bias_5:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 33408
          - 128
        block.weight_9:0:
          dtype: fp32
          shape:
          - 32
          - 64
          location:
          - 33536
          - 8192
        block.bias_6:0:
          dtype: fp32
          shape:
          - 64
          location:
          - 41728
          - 256
        block.weight_10:0:
          dtype: fp32
          shape:
          - 64
          - 32
          location:
          - 41984
          - 8192
        block.bias_7:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 50176
          - 128
        block.weight_11:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 50304
          - 128
        block.bias_8:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 50432
          - 128
        /block/op21.reshape.column:0:
          dtype: s32
          shape:
          - 1
          location:
          - 50560
          - 4
        block.weight_12:0:
          dtype: fp32
          shape:
          - 32
          - 32
          location:
          - 50624
          - 4096
        block.bias_9:0:
          dtype: fp32
          shape:
          - 32
          location:
          - 54720
          - 128
        block.weight_13:0:
          dtype: fp32
          shape:
          - 32
          - 3
          location:
          - 54848
          - 384
        block.bias_10:0:
          dtype: fp32
          shape:
          - 3
          location:
          - 55232
          - 12
    /block/Reshape:
      type: Reshape
      input:
        input_ids:0: {}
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
        token_type_ids:0: {}
      output:
        /block/Reshape_1:0: {}
      attr:
        dst_shape: -1
    /block/Gather_1:
      type: Gather
      input:
        /block/Reshape_1:0: {}
        block.weight_1:0: {}
      output:
        /block/Gather_1:0: {}
      attr:
        axis: 0
        batch_dims: 0
    /block/Reshape_2:
      type: Reshape
      input:
        block.weight_2:0: {}
        input_ids:0: {}
      output:
        /block/Reshape_2:0: {}
      attr:
        dst_shape: 1,-1,32
        dims: 1
    /block/Reshape_3:
      type: Reshape
      input:
        /block/Gather_1:0: {}
        input_ids:0: {}
      output:
        /block/Reshape_3:0: {}
      attr:
        dst_shape: -1,-1,32
        dims: 0,1
    /block/BinaryAdd:
      type: BinaryAdd
      input:
        /block/Reshape_3:0: {}
        /block/Reshape_2:0: {}
      output:
        /block/BinaryAdd:0: {}
    /block/Reshape_4:
      type: Reshape
      input:
        /block/BinaryAdd:0: {}
      output:
        /block/Reshape_4:0: {}
      attr:
        dst_shape: -1,32
    /block/BinaryAdd_1:
      type: BinaryAdd
      input:
        /block/Gather:0: {}
        /block/Reshape_4:0: {}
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
    /block/InnerProduct:
      type: InnerProduct
      input:
        /block/LayerNorm:0: {}
        block.weight_4:0: {}
        block.bias_1:0: {}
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
        /block/LayerNorm:0: {}
        block.weight_5:0: {}
        block.bias_2:0: {}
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
        /block/LayerNorm:0: {}
        block.weight_6:0: {}
        block.bias_3:0: {}
        input_ids:0: {}
      output:
        /block/InnerProduct_2:0: {}
      attr:
        src1_perm: 1,0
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
      output:
        /block/Softmax:0: {}
    /block/Matmul_1:
      type: Matmul
      input:
        /block/Softmax:0: {}
        /block/InnerProduct_2:0: {}
      output:
        /block/Matmul_1:0: {}
      attr:
        src1_perm: 0,2,1,3
        dst_perm: 0,2,1,3
        reshape: -1,32
    /block/InnerProduct_3:
      type: InnerProduct
      input:
        /block/Matmul_1:0: {}
        block.weight_7:0: {}
        block.bias_4:0: {}
        /block/LayerNorm:0: {}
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
    /block/InnerProduct_4:
      type: InnerProduct
      input:
        /block/LayerNorm_1:0: {}
        block.weight_9:0: {}
        block.bias_6:0: {}
      output:
        /block/InnerProduct_4:0: {}
      attr:
        src1_perm: 1,0
        append_op: gelu_tanh
    /block/InnerProduct_5:
      type: InnerProduct
      input:
        /block/InnerProduct_4:0: {}
        block.weight_10:0: {}
        block.bias_7:0: {}
        /block/LayerNorm_1:0: {}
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
        /block/op21.reshape.column:0: {}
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
    /block/InnerProduct_6:
      type: InnerProduct
      input:
        /block/Reshape_6:0: {}
        block.weight_12:0: {}
        block.bias_9:0: {}
      output:
        /block/InnerProduct_6:0: {}
      attr:
        src1_perm: 1,0
        append_op: tanh
    /block/InnerProduct_7:
      type: InnerProduct
      input:
        /block/InnerProduct_6:0: {}
        block.weight_13:0: {}
        block.bias_10:0: {}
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
