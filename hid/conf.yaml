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
        embeddings.word_embeddings.weight:0:
          dtype: fp32
          shape:
          - 99
          - 48
          location:
          - 0
          - 19008
        embeddings.token_type_embeddings.weight:0:
          dtype: fp32
          shape:
          - 2
          - 48
          location:
          - 19008
          - 384
        embeddings.position_embeddings.weight:0:
          dtype: fp32
          shape:
          - 96
          - 48
          location:
          - 19392
          - 18432
        embeddings.LayerNorm.weight:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 37824
          - 192
        embeddings.LayerNorm.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 38016
          - 192
        encoder.layer.0.attention.self.query.weight:0:
          dtype: fp32
          shape:
          - 48
          - 48
          location:
          - 38208
          - 9216
        encoder.layer.0.attention.self.query.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 47424
          - 192
        encoder.layer.0.attention.self.key.weight:0:
          dtype: fp32
          shape:
          - 48
          - 48
          location:
          - 47616
          - 9216
        encoder.layer.0.attention.self.key.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 56832
          - 192
        encoder.layer.0.attention.self.value.weight:0:
          dtype: fp32
          shape:
          - 48
          - 48
          location:
          - 57024
          - 9216
        encoder.layer.0.attention.self.value.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 66240
          - 192
        encoder.layer.0.attention.output.dense.weight:0:
          dtype: fp32
          shape:
          - 48
          - 48
          location:
          - 66432
          - 9216
        encoder.layer.0.attention.output.dense.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 75648
          - 192
        encoder.layer.0.attention.output.LayerNorm.weight:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 75840
          - 192
        encoder.layer.0.attention.output.LayerNorm.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 76032
          - 192
        encoder.layer.0.intermediate.dense.weight:0:
          dtype: fp32
          shape:
          - 48
          - 80
          location:
          - 76224
          - 15360
        encoder.layer.0.intermediate.dense.bias:0:
          dtype: fp32
          shape:
          - 80
          location:
          - 91584
          - 320
        encoder.layer.0.output.dense.weight:0:
          dtype: fp32
          shape:
          - 80
          - 48
          location:
          - 91904
          - 15360
        encoder.layer.0.output.dense.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 107264
          - 192
        encoder.layer.0.output.LayerNorm.weight:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 107456
          - 192
        encoder.layer.0.output.LayerNorm.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 107648
          - 192
        encoder.layer.1.attention.self.query.weight:0:
          dtype: fp32
          shape:
          - 48
          - 48
          location:
          - 107840
          - 9216
        encoder.layer.1.attention.self.query.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 117056
          - 192
        encoder.layer.1.attention.self.key.weight:0:
          dtype: fp32
          shape:
          - 48
          - 48
          location:
          - 117248
          - 9216
        encoder.layer.1.attention.self.key.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 126464
          - 192
        encoder.layer.1.attention.self.value.weight:0:
          dtype: fp32
          shape:
          - 48
          - 48
          location:
          - 126656
          - 9216
        encoder.layer.1.attention.self.value.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 135872
          - 192
        encoder.layer.1.attention.output.dense.weight:0:
          dtype: fp32
          shape:
          - 48
          - 48
          location:
          - 136064
          - 9216
        encoder.layer.1.attention.output.dense.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 145280
          - 192
        encoder.layer.1.attention.output.LayerNorm.weight:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 145472
          - 192
        encoder.layer.1.attention.output.LayerNorm.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 145664
          - 192
        encoder.layer.1.intermediate.dense.weight:0:
          dtype: fp32
          shape:
          - 48
          - 80
          location:
          - 145856
          - 15360
        encoder.layer.1.intermediate.dense.bias:0:
          dtype: fp32
          shape:
          - 80
          location:
          - 161216
          - 320
        encoder.layer.1.output.dense.weight:0:
          dtype: fp32
          shape:
          - 80
          - 48
          location:
          - 161536
          - 15360
        encoder.layer.1.output.dense.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 176896
          - 192
        encoder.layer.1.output.LayerNorm.weight:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 177088
          - 192
        encoder.layer.1.output.LayerNorm.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 177280
          - 192
        select.column:0:
          dtype: s32
          shape:
          - 1
          location:
          - 177472
          - 4
        pooler.dense.weight:0:
          dtype: fp32
          shape:
          - 48
          - 48
          location:
          - 177536
          - 9216
        pooler.dense.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 186752
          - 192
    /embeddings/word_embeddings/Reshape:
      type: Reshape
      input:
        input_ids:0: {}
      output:
        /embeddings/word_embeddings/Reshape:0: {}
      attr:
        dst_shape: -1
    /embeddings/word_embeddings/Gather:
      type: Gather
      input:
        /embeddings/word_embeddings/Reshape:0: {}
        embeddings.word_embeddings.weight:0: {}
      output:
        /embeddings/word_embeddings/Gather:0: {}
      attr:
        axis: 0
        batch_dims: 0
    /embeddings/token_type_embeddings/Reshape:
      type: Reshape
      input:
        token_type_ids:0: {}
      output:
        /embeddings/token_type_embeddings/Reshape:0: {}
      attr:
        dst_shape: -1
    /embeddings/token_type_embeddings/Gather:
      type: Gather
      input:
        /embeddings/token_type_embeddings/Reshape:0: {}
        embeddings.token_type_embeddings.weight:0: {}
      output:
        /embeddings/token_type_embeddings/Gather:0: {}
      attr:
        axis: 0
        batch_dims: 0
    /embeddings/BinaryAdd:
      type: BinaryAdd
      input:
        /embeddings/word_embeddings/Gather:0: {}
        /embeddings/token_type_embeddings/Gather:0: {}
      output:
        /embeddings/BinaryAdd:0: {}
    /embeddings/position_embeddings/Reshape:
      type: Reshape
      input:
        embeddings.position_embeddings.weight:0: {}
        input_ids:0: {}
      output:
        /embeddings/position_embeddings/Reshape:0: {}
      attr:
        dst_shape: 1,-1,48
        dims: 1
    /embeddings/Reshape:
      type: Reshape
      input:
        /embeddings/BinaryAdd:0: {}
        input_ids:0: {}
      output:
        /embeddings/Reshape:0: {}
      attr:
        dst_shape: -1,-1,48
        dims: 0,1
    /embeddings/BinaryAdd_1:
      type: BinaryAdd
      input:
        /embeddings/Reshape:0: {}
        /embeddings/position_embeddings/Reshape:0: {}
      output:
        /embeddings/BinaryAdd_1:0: {}
    /embeddings/Reshape_1:
      type: Reshape
      input:
        /embeddings/BinaryAdd_1:0: {}
      output:
        /embeddings/Reshape_1:0: {}
      attr:
        dst_shape: -1,48
    /embeddings/LayerNorm/LayerNorm:
      type: LayerNorm
      input:
        /embeddings/Reshape_1:0: {}
        embeddings.LayerNorm.weight:0: {}
        embeddings.LayerNorm.bias:0: {}
      output:
        /embeddings/LayerNorm/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    padding_sequence:
      type: PaddingSequence
      input:
        attention_mask:0: {}
      output:
        padding_sequence:0: {}
      attr:
        dst_shape: -1,3,0,-1
        dims: 1
    /encoder/layer/0/attention/self/query/InnerProduct:
      type: InnerProduct
      input:
        /embeddings/LayerNorm/LayerNorm:0: {}
        encoder.layer.0.attention.self.query.weight:0: {}
        encoder.layer.0.attention.self.query.bias:0: {}
        input_ids:0: {}
      output:
        /encoder/layer/0/attention/self/query/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /encoder/layer/0/attention/self/key/InnerProduct:
      type: InnerProduct
      input:
        /embeddings/LayerNorm/LayerNorm:0: {}
        encoder.layer.0.attention.self.key.weight:0: {}
        encoder.layer.0.attention.self.key.bias:0: {}
        input_ids:0: {}
      output:
        /encoder/layer/0/attention/self/key/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /encoder/layer/0/attention/self/value/InnerProduct:
      type: InnerProduct
      input:
        /embeddings/LayerNorm/LayerNorm:0: {}
        encoder.layer.0.attention.self.value.weight:0: {}
        encoder.layer.0.attention.self.value.bias:0: {}
        input_ids:0: {}
      output:
        /encoder/layer/0/attention/self/value/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /encoder/layer/0/attention/self/Matmul:
      type: Matmul
      input:
        /encoder/layer/0/attention/self/query/InnerProduct:0: {}
        /encoder/layer/0/attention/self/key/InnerProduct:0: {}
        padding_sequence:0: {}
      output:
        /encoder/layer/0/attention/self/Matmul:0: {}
      attr:
        src0_perm: 0,2,1,3
        src1_perm: 0,2,3,1
        output_scale: 0.25
        format_any: false
        append_op: binary_add
    /encoder/layer/0/attention/self/Softmax:
      type: Softmax
      input:
        /encoder/layer/0/attention/self/Matmul:0: {}
      output:
        /encoder/layer/0/attention/self/Softmax:0: {}
    /encoder/layer/0/attention/self/Matmul_1:
      type: Matmul
      input:
        /encoder/layer/0/attention/self/Softmax:0: {}
        /encoder/layer/0/attention/self/value/InnerProduct:0: {}
      output:
        /encoder/layer/0/attention/self/Matmul_1:0: {}
      attr:
        src1_perm: 0,2,1,3
        dst_perm: 0,2,1,3
        reshape: -1,48
    /encoder/layer/0/attention/output/dense/InnerProduct:
      type: InnerProduct
      input:
        /encoder/layer/0/attention/self/Matmul_1:0: {}
        encoder.layer.0.attention.output.dense.weight:0: {}
        encoder.layer.0.attention.output.dense.bias:0: {}
        /embeddings/LayerNorm/LayerNorm:0: {}
      output:
        /encoder/layer/0/attention/output/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /encoder/layer/0/attention/output/LayerNorm/LayerNorm:
      type: LayerNorm
      input:
        /encoder/layer/0/attention/output/dense/InnerProduct:0: {}
        encoder.layer.0.attention.output.LayerNorm.weight:0: {}
        encoder.layer.0.attention.output.LayerNorm.bias:0: {}
      output:
        /encoder/layer/0/attention/output/LayerNorm/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    /encoder/layer/0/intermediate/dense/InnerProduct:
      type: InnerProduct
      input:
        /encoder/layer/0/attention/output/LayerNorm/LayerNorm:0: {}
        encoder.layer.0.intermediate.dense.weight:0: {}
        encoder.layer.0.intermediate.dense.bias:0: {}
      output:
        /encoder/layer/0/intermediate/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: gelu_tanh
    /encoder/layer/0/output/dense/InnerProduct:
      type: InnerProduct
      input:
        /encoder/layer/0/intermediate/dense/InnerProduct:0: {}
        encoder.layer.0.output.dense.weight:0: {}
        encoder.layer.0.output.dense.bias:0: {}
        /encoder/layer/0/attention/output/LayerNorm/LayerNorm:0: {}
      output:
        /encoder/layer/0/output/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /encoder/layer/0/output/LayerNorm/LayerNorm:
      type: LayerNorm
      input:
        /encoder/layer/0/output/dense/InnerProduct:0: {}
        encoder.layer.0.output.LayerNorm.weight:0: {}
        encoder.layer.0.output.LayerNorm.bias:0: {}
      output:
        /encoder/layer/0/output/LayerNorm/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    /encoder/layer/1/attention/self/query/InnerProduct:
      type: InnerProduct
      input:
        /encoder/layer/0/output/LayerNorm/LayerNorm:0: {}
        encoder.layer.1.attention.self.query.weight:0: {}
        encoder.layer.1.attention.self.query.bias:0: {}
        input_ids:0: {}
      output:
        /encoder/layer/1/attention/self/query/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /encoder/layer/1/attention/self/key/InnerProduct:
      type: InnerProduct
      input:
        /encoder/layer/0/output/LayerNorm/LayerNorm:0: {}
        encoder.layer.1.attention.self.key.weight:0: {}
        encoder.layer.1.attention.self.key.bias:0: {}
        input_ids:0: {}
      output:
        /encoder/layer/1/attention/self/key/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /encoder/layer/1/attention/self/value/InnerProduct:
      type: InnerProduct
      input:
        /encoder/layer/0/output/LayerNorm/LayerNorm:0: {}
        encoder.layer.1.attention.self.value.weight:0: {}
        encoder.layer.1.attention.self.value.bias:0: {}
        input_ids:0: {}
      output:
        /encoder/layer/1/attention/self/value/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /encoder/layer/1/attention/self/Matmul:
      type: Matmul
      input:
        /encoder/layer/1/attention/self/query/InnerProduct:0: {}
        /encoder/layer/1/attention/self/key/InnerProduct:0: {}
        padding_sequence:0: {}
      output:
        /encoder/layer/1/attention/self/Matmul:0: {}
      attr:
        src0_perm: 0,2,1,3
        src1_perm: 0,2,3,1
        output_scale: 0.25
        format_any: false
        append_op: binary_add
    /encoder/layer/1/attention/self/Softmax:
      type: Softmax
      input:
        /encoder/layer/1/attention/self/Matmul:0: {}
      output:
        /encoder/layer/1/attention/self/Softmax:0: {}
    /encoder/layer/1/attention/self/Matmul_1:
      type: Matmul
      input:
        /encoder/layer/1/attention/self/Softmax:0: {}
        /encoder/layer/1/attention/self/value/InnerProduct:0: {}
      output:
        /encoder/layer/1/attention/self/Matmul_1:0: {}
      attr:
        src1_perm: 0,2,1,3
        dst_perm: 0,2,1,3
        reshape: -1,48
    /encoder/layer/1/attention/output/dense/InnerProduct:
      type: InnerProduct
      input:
        /encoder/layer/1/attention/self/Matmul_1:0: {}
        encoder.layer.1.attention.output.dense.weight:0: {}
        encoder.layer.1.attention.output.dense.bias:0: {}
        /encoder/layer/0/output/LayerNorm/LayerNorm:0: {}
      output:
        /encoder/layer/1/attention/output/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /encoder/layer/1/attention/output/LayerNorm/LayerNorm:
      type: LayerNorm
      input:
        /encoder/layer/1/attention/output/dense/InnerProduct:0: {}
        encoder.layer.1.attention.output.LayerNorm.weight:0: {}
        encoder.layer.1.attention.output.LayerNorm.bias:0: {}
      output:
        /encoder/layer/1/attention/output/LayerNorm/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    /encoder/layer/1/intermediate/dense/InnerProduct:
      type: InnerProduct
      input:
        /encoder/layer/1/attention/output/LayerNorm/LayerNorm:0: {}
        encoder.layer.1.intermediate.dense.weight:0: {}
        encoder.layer.1.intermediate.dense.bias:0: {}
      output:
        /encoder/layer/1/intermediate/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: gelu_tanh
    /encoder/layer/1/output/dense/InnerProduct:
      type: InnerProduct
      input:
        /encoder/layer/1/intermediate/dense/InnerProduct:0: {}
        encoder.layer.1.output.dense.weight:0: {}
        encoder.layer.1.output.dense.bias:0: {}
        /encoder/layer/1/attention/output/LayerNorm/LayerNorm:0: {}
      output:
        /encoder/layer/1/output/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /encoder/layer/1/output/LayerNorm/LayerNorm:
      type: LayerNorm
      input:
        /encoder/layer/1/output/dense/InnerProduct:0: {}
        encoder.layer.1.output.LayerNorm.weight:0: {}
        encoder.layer.1.output.LayerNorm.bias:0: {}
      output:
        /encoder/layer/1/output/LayerNorm/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    last_hidden_state:
      type: Reshape
      input:
        /encoder/layer/1/output/LayerNorm/LayerNorm:0: {}
        input_ids:0: {}
      output:
        last_hidden_state:0: {}
      attr:
        dst_shape: -1,-1,48
        dims: 0,1
    /pooler/Reshape:
      type: Reshape
      input:
        /encoder/layer/1/output/LayerNorm/LayerNorm:0: {}
        input_ids:0: {}
      output:
        /pooler/Reshape:0: {}
      attr:
        dst_shape: -1,-1,48
        dims: 0,1
    /pooler/Gather:
      type: Gather
      input:
        select.column:0: {}
        /pooler/Reshape:0: {}
      output:
        /pooler/Gather:0: {}
      attr:
        axis: 0
        batch_dims: 1
    /pooler/Reshape_1:
      type: Reshape
      input:
        /pooler/Gather:0: {}
      output:
        /pooler/Reshape_1:0: {}
      attr:
        dst_shape: -1,48
    /pooler/dense/InnerProduct:
      type: InnerProduct
      input:
        /pooler/Reshape_1:0: {}
        pooler.dense.weight:0: {}
        pooler.dense.bias:0: {}
      output:
        /pooler/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: tanh
    pooler_output:
      type: Reshape
      input:
        /pooler/dense/InnerProduct:0: {}
        input_ids:0: {}
      output:
        pooler_output:0: {}
      attr:
        dst_shape: -1,48
        dims: '0'
    hidden_states_0:
      type: Reshape
      input:
        /embeddings/LayerNorm/LayerNorm:0: {}
        input_ids:0: {}
      output:
        hidden_states_0:0: {}
      attr:
        dst_shape: -1,-1,48
        dims: 0,1
    hidden_states_1:
      type: Reshape
      input:
        /encoder/layer/0/output/LayerNorm/LayerNorm:0: {}
        input_ids:0: {}
      output:
        hidden_states_1:0: {}
      attr:
        dst_shape: -1,-1,48
        dims: 0,1
    hidden_states_2:
      type: Reshape
      input:
        /encoder/layer/1/output/LayerNorm/LayerNorm:0: {}
        input_ids:0: {}
      output:
        hidden_states_2:0: {}
      attr:
        dst_shape: -1,-1,48
        dims: 0,1
    output_data:
      type: Output
      input:
        last_hidden_state:0: {}
        pooler_output:0: {}
        hidden_states_0:0: {}
        hidden_states_1:0: {}
        hidden_states_2:0: {}
