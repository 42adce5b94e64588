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
        bert.embeddings.word_embeddings.weight:0:
          dtype: fp32
          shape:
          - 99
          - 48
          location:
          - 0
          - 19008
        bert.embeddings.token_type_embeddings.weight:0:
          dtype: fp32
          shape:
          - 2
          - 48
          location:
          - 19008
          - 384
        bert.embeddings.position_embeddings.weight:0:
          dtype: fp32
          shape:
          - 96
          - 48
          location:
          - 19392
          - 18432
        bert.embeddings.LayerNorm.weight:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 37824
          - 192
        bert.embeddings.LayerNorm.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 38016
          - 192
        bert.embeddings.LayerNorm.weight_1:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 38208
          - 192
        bert.embeddings.LayerNorm.bias_1:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 38400
          - 192
        layer_norm.smoothed.norm_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 38592
          - 4
        layer_norm.smoothed.norm_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 38656
          - 4
        bert.encoder.layer.0.attention.self.query.weight:0:
          dtype: s8
          shape:
          - 48
          - 48
          location:
          - 38720
          - 2304
        linear_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 41024
          - 4
        linear_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 41088
          - 4
        linear.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 41152
          - 192
        linear.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 41344
          - 192
        linear_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 41536
          - 4
        linear_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 41600
          - 4
        bert.encoder.layer.0.attention.self.query.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 41664
          - 192
        bert.encoder.layer.0.attention.self.key.weight:0:
          dtype: s8
          shape:
          - 48
          - 48
          location:
          - 41856
          - 2304
        linear_1_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 44160
          - 4
        linear_1_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 44224
          - 4
        linear_1.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 44288
          - 192
        linear_1.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 44480
          - 192
        linear_1_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 44672
          - 4
        linear_1_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 44736
          - 4
        bert.encoder.layer.0.attention.self.key.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 44800
          - 192
        bert.encoder.layer.0.attention.self.value.weight:0:
          dtype: s8
          shape:
          - 48
          - 48
          location:
          - 44992
          - 2304
        linear_2_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 47296
          - 4
        linear_2_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 47360
          - 4
        linear_2.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 47424
          - 192
        linear_2.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 47616
          - 192
        linear_2_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 47808
          - 4
        linear_2_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 47872
          - 4
        bert.encoder.layer.0.attention.self.value.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 47936
          - 192
        scaled_dot_product_attention.attention_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 48128
          - 4
        scaled_dot_product_attention.attention_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 48192
          - 4
        scaled_dot_product_attention.attention_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 48256
          - 4
        scaled_dot_product_attention.attention_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 48320
          - 4
        scaled_dot_product_attention.attention_min_2:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 48384
          - 4
        scaled_dot_product_attention.attention_max_2:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 48448
          - 4
        scaled_dot_product_attention.attention_min_3:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 48512
          - 4
        scaled_dot_product_attention.attention_max_3:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 48576
          - 4
        bert.encoder.layer.0.attention.output.dense.weight:0:
          dtype: s8
          shape:
          - 48
          - 48
          location:
          - 48640
          - 2304
        linear_3_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 50944
          - 4
        linear_3_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 51008
          - 4
        linear_3.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 51072
          - 192
        linear_3.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 51264
          - 192
        linear_3_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 51456
          - 4
        linear_3_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 51520
          - 4
        bert.encoder.layer.0.attention.output.dense.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 51584
          - 192
        bert.encoder.layer.0.attention.output.LayerNorm.weight:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 51776
          - 192
        bert.encoder.layer.0.attention.output.LayerNorm.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 51968
          - 192
        bert.encoder.layer.0.attention.output.LayerNorm.weight_1:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 52160
          - 192
        bert.encoder.layer.0.attention.output.LayerNorm.bias_1:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 52352
          - 192
        layer_norm_1.smoothed.norm_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 52544
          - 4
        layer_norm_1.smoothed.norm_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 52608
          - 4
        bert.encoder.layer.0.intermediate.dense.weight:0:
          dtype: s8
          shape:
          - 48
          - 80
          location:
          - 52672
          - 3840
        linear_4_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 56512
          - 4
        linear_4_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 56576
          - 4
        linear_4.weight_min:0:
          dtype: fp32
          shape:
          - 80
          location:
          - 56640
          - 320
        linear_4.weight_max:0:
          dtype: fp32
          shape:
          - 80
          location:
          - 56960
          - 320
        linear_4_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 57280
          - 4
        linear_4_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 57344
          - 4
        bert.encoder.layer.0.intermediate.dense.bias:0:
          dtype: fp32
          shape:
          - 80
          location:
          - 57408
          - 320
        bert.encoder.layer.0.output.dense.weight:0:
          dtype: s8
          shape:
          - 80
          - 48
          location:
          - 57728
          - 3840
        linear_5_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 61568
          - 4
        linear_5_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 61632
          - 4
        linear_5.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 61696
          - 192
        linear_5.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 61888
          - 192
        linear_5_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 62080
          - 4
        linear_5_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 62144
          - 4
        bert.encoder.layer.0.output.dense.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 62208
          - 192
        bert.encoder.layer.0.output.LayerNorm.weight:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 62400
          - 192
        bert.encoder.layer.0.output.LayerNorm.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 62592
          - 192
        bert.encoder.layer.0.output.LayerNorm.weight_1:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 62784
          - 192
        bert.encoder.layer.0.output.LayerNorm.bias_1:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 62976
          - 192
        layer_norm_2.smoothed.norm_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 63168
          - 4
        layer_norm_2.smoothed.norm_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 63232
          - 4
        bert.encoder.layer.1.attention.self.query.weight:0:
          dtype: s8
          shape:
          - 48
          - 48
          location:
          - 63296
          - 2304
        linear_6_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 65600
          - 4
        linear_6_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 65664
          - 4
        linear_6.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 65728
          - 192
        linear_6.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 65920
          - 192
        linear_6_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 66112
          - 4
        linear_6_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 66176
          - 4
        bert.encoder.layer.1.attention.self.query.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 66240
          - 192
        bert.encoder.layer.1.attention.self.key.weight:0:
          dtype: s8
          shape:
          - 48
          - 48
          location:
          - 66432
          - 2304
        linear_7_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 68736
          - 4
        linear_7_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 68800
          - 4
        linear_7.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 68864
          - 192
        linear_7.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 69056
          - 192
        linear_7_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 69248
          - 4
        linear_7_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 69312
          - 4
        bert.encoder.layer.1.attention.self.key.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 69376
          - 192
        bert.encoder.layer.1.attention.self.value.weight:0:
          dtype: s8
          shape:
          - 48
          - 48
          location:
          - 69568
          - 2304
        linear_8_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 71872
          - 4
        linear_8_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 71936
          - 4
        linear_8.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 72000
          - 192
        linear_8.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 72192
          - 192
        linear_8_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 72384
          - 4
        linear_8_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 72448
          - 4
        bert.encoder.layer.1.attention.self.value.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 72512
          - 192
        scaled_dot_product_attention_1.attention_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 72704
          - 4
        scaled_dot_product_attention_1.attention_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 72768
          - 4
        scaled_dot_product_attention_1.attention_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 72832
          - 4
        scaled_dot_product_attention_1.attention_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 72896
          - 4
        scaled_dot_product_attention_1.attention_min_2:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 72960
          - 4
        scaled_dot_product_attention_1.attention_max_2:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 73024
          - 4
        scaled_dot_product_attention_1.attention_min_3:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 73088
          - 4
        scaled_dot_product_attention_1.attention_max_3:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 73152
          - 4
        bert.encoder.layer.1.attention.output.dense.weight:0:
          dtype: s8
          shape:
          - 48
          - 48
          location:
          - 73216
          - 2304
        linear_9_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 75520
          - 4
        linear_9_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 75584
          - 4
        linear_9.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 75648
          - 192
        linear_9.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 75840
          - 192
        linear_9_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 76032
          - 4
        linear_9_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 76096
          - 4
        bert.encoder.layer.1.attention.output.dense.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 76160
          - 192
        bert.encoder.layer.1.attention.output.LayerNorm.weight:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 76352
          - 192
        bert.encoder.layer.1.attention.output.LayerNorm.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 76544
          - 192
        bert.encoder.layer.1.attention.output.LayerNorm.weight_1:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 76736
          - 192
        bert.encoder.layer.1.attention.output.LayerNorm.bias_1:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 76928
          - 192
        layer_norm_3.smoothed.norm_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 77120
          - 4
        layer_norm_3.smoothed.norm_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 77184
          - 4
        bert.encoder.layer.1.intermediate.dense.weight:0:
          dtype: s8
          shape:
          - 48
          - 80
          location:
          - 77248
          - 3840
        linear_10_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 81088
          - 4
        linear_10_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 81152
          - 4
        linear_10.weight_min:0:
          dtype: fp32
          shape:
          - 80
          location:
          - 81216
          - 320
        linear_10.weight_max:0:
          dtype: fp32
          shape:
          - 80
          location:
          - 81536
          - 320
        linear_10_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 81856
          - 4
        linear_10_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 81920
          - 4
        bert.encoder.layer.1.intermediate.dense.bias:0:
          dtype: fp32
          shape:
          - 80
          location:
          - 81984
          - 320
        bert.encoder.layer.1.output.dense.weight:0:
          dtype: s8
          shape:
          - 80
          - 48
          location:
          - 82304
          - 3840
        linear_11_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 86144
          - 4
        linear_11_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 86208
          - 4
        linear_11.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 86272
          - 192
        linear_11.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 86464
          - 192
        linear_11_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 86656
          - 4
        linear_11_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 86720
          - 4
        bert.encoder.layer.1.output.dense.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 86784
          - 192
        bert.encoder.layer.1.output.LayerNorm.weight:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 86976
          - 192
        bert.encoder.layer.1.output.LayerNorm.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 87168
          - 192
        select.column:0:
          dtype: s32
          shape:
          - 1
          location:
          - 87360
          - 4
        select_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 87424
          - 4
        select_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 87488
          - 4
        bert.pooler.dense.weight:0:
          dtype: s8
          shape:
          - 48
          - 48
          location:
          - 87552
          - 2304
        linear_12_min:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 89856
          - 4
        linear_12_max:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 89920
          - 4
        linear_12.weight_min:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 89984
          - 192
        linear_12.weight_max:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 90176
          - 192
        linear_12_min_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 90368
          - 4
        linear_12_max_1:0:
          dtype: fp32
          shape:
          - 1
          location:
          - 90432
          - 4
        bert.pooler.dense.bias:0:
          dtype: fp32
          shape:
          - 48
          location:
          - 90496
          - 192
        classifier.weight:0:
          dtype: fp32
          shape:
          - 48
          - 2
          location:
          - 90688
          - 384
        classifier.bias:0:
          dtype: fp32
          shape:
          - 2
          location:
          - 91072
          - 8
    /bert/embeddings/word_embeddings/Reshape:
      type: Reshape
      input:
        input_ids:0: {}
      output:
        /bert/embeddings/word_embeddings/Reshape:0: {}
      attr:
        dst_shape: -1
    /bert/embeddings/word_embeddings/Gather:
      type: Gather
      input:
        /bert/embeddings/word_embeddings/Reshape:0: {}
        bert.embeddings.word_embeddings.weight:0: {}
      output:
        /bert/embeddings/word_embeddings/Gather:0: {}
      attr:
        axis: 0
        batch_dims: 0
    /bert/embeddings/token_type_embeddings/Reshape:
      type: Reshape
      input:
        token_type_ids:0: {}
      output:
        /bert/embeddings/token_type_embeddings/Reshape:0: {}
      attr:
        dst_shape: -1
    /bert/embeddings/token_type_embeddings/Gather:
      type: Gather
      input:
        /bert/embeddings/token_type_embeddings/Reshape:0: {}
        bert.embeddings.token_type_embeddings.weight:0: {}
      output:
        /bert/embeddings/token_type_embeddings/Gather:0: {}
      attr:
        axis: 0
        batch_dims: 0
    /bert/embeddings/BinaryAdd:
      type: BinaryAdd
      input:
        /bert/embeddings/word_embeddings/Gather:0: {}
        /bert/embeddings/token_type_embeddings/Gather:0: {}
      output:
        /bert/embeddings/BinaryAdd:0: {}
    /bert/embeddings/position_embeddings/Reshape:
      type: Reshape
      input:
        bert.embeddings.position_embeddings.weight:0: {}
        input_ids:0: {}
      output:
        /bert/embeddings/position_embeddings/Reshape:0: {}
      attr:
        dst_shape: 1,-1,48
        dims: 1
    /bert/embeddings/Reshape:
      type: Reshape
      input:
        /bert/embeddings/BinaryAdd:0: {}
        input_ids:0: {}
      output:
        /bert/embeddings/Reshape:0: {}
      attr:
        dst_shape: -1,-1,48
        dims: 0,1
    /bert/embeddings/BinaryAdd_1:
      type: BinaryAdd
      input:
        /bert/embeddings/Reshape:0: {}
        /bert/embeddings/position_embeddings/Reshape:0: {}
      output:
        /bert/embeddings/BinaryAdd_1:0: {}
    /bert/embeddings/Reshape_1:
      type: Reshape
      input:
        /bert/embeddings/BinaryAdd_1:0: {}
      output:
        /bert/embeddings/Reshape_1:0: {}
      attr:
        dst_shape: -1,48
    /bert/embeddings/LayerNorm/LayerNorm:
      type: LayerNorm
      input:
        /bert/embeddings/Reshape_1:0: {}
        bert.embeddings.LayerNorm.weight:0: {}
        bert.embeddings.LayerNorm.bias:0: {}
      output:
        /bert/embeddings/LayerNorm/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    /bert/embeddings/LayerNorm/LayerNorm_1:
      type: LayerNorm
      input:
        /bert/embeddings/Reshape_1:0: {}
        bert.embeddings.LayerNorm.weight_1:0: {}
        bert.embeddings.LayerNorm.bias_1:0: {}
      output:
        /bert/embeddings/LayerNorm/LayerNorm_1:0: {}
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
    /bert/embeddings/LayerNorm/Quantize:
      type: Quantize
      input:
        /bert/embeddings/LayerNorm/LayerNorm_1:0: {}
        layer_norm.smoothed.norm_min:0: {}
        layer_norm.smoothed.norm_max:0: {}
      output:
        /bert/embeddings/LayerNorm/Quantize:0: {}
      attr:
        output_dtype: u8
    /bert/encoder/layer/0/attention/self/query/InnerProduct:
      type: InnerProduct
      input:
        /bert/embeddings/LayerNorm/Quantize:0: {}
        bert.encoder.layer.0.attention.self.query.weight:0: {}
        bert.encoder.layer.0.attention.self.query.bias:0: {}
        linear_min:0: {}
        linear_max:0: {}
        linear.weight_min:0: {}
        linear.weight_max:0: {}
        linear_min_1:0: {}
        linear_max_1:0: {}
        input_ids:0: {}
      output:
        /bert/encoder/layer/0/attention/self/query/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /bert/encoder/layer/0/attention/self/key/InnerProduct:
      type: InnerProduct
      input:
        /bert/embeddings/LayerNorm/Quantize:0: {}
        bert.encoder.layer.0.attention.self.key.weight:0: {}
        bert.encoder.layer.0.attention.self.key.bias:0: {}
        linear_1_min:0: {}
        linear_1_max:0: {}
        linear_1.weight_min:0: {}
        linear_1.weight_max:0: {}
        linear_1_min_1:0: {}
        linear_1_max_1:0: {}
        input_ids:0: {}
      output:
        /bert/encoder/layer/0/attention/self/key/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /bert/encoder/layer/0/attention/self/value/InnerProduct:
      type: InnerProduct
      input:
        /bert/embeddings/LayerNorm/Quantize:0: {}
        bert.encoder.layer.0.attention.self.value.weight:0: {}
        bert.encoder.layer.0.attention.self.value.bias:0: {}
        linear_2_min:0: {}
        linear_2_max:0: {}
        linear_2.weight_min:0: {}
        linear_2.weight_max:0: {}
        linear_2_min_1:0: {}
        linear_2_max_1:0: {}
        input_ids:0: {}
      output:
        /bert/encoder/layer/0/attention/self/value/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        output_dtype: s8
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /bert/encoder/layer/0/attention/self/Matmul:
      type: Matmul
      input:
        /bert/encoder/layer/0/attention/self/query/InnerProduct:0: {}
        /bert/encoder/layer/0/attention/self/key/InnerProduct:0: {}
        padding_sequence:0: {}
      output:
        /bert/encoder/layer/0/attention/self/Matmul:0: {}
      attr:
        src0_perm: 0,2,1,3
        src1_perm: 0,2,3,1
        output_scale: 0.25
        format_any: false
        append_op: binary_add
    /bert/encoder/layer/0/attention/self/Softmax:
      type: Softmax
      input:
        /bert/encoder/layer/0/attention/self/Matmul:0: {}
        scaled_dot_product_attention.attention_min:0: {}
        scaled_dot_product_attention.attention_max:0: {}
      output:
        /bert/encoder/layer/0/attention/self/Softmax:0: {}
      attr:
        output_dtype: u8
    /bert/encoder/layer/0/attention/self/Matmul_1:
      type: Matmul
      input:
        /bert/encoder/layer/0/attention/self/Softmax:0: {}
        /bert/encoder/layer/0/attention/self/value/InnerProduct:0: {}
        scaled_dot_product_attention.attention_min_1:0: {}
        scaled_dot_product_attention.attention_max_1:0: {}
        scaled_dot_product_attention.attention_min_2:0: {}
        scaled_dot_product_attention.attention_max_2:0: {}
        scaled_dot_product_attention.attention_min_3:0: {}
        scaled_dot_product_attention.attention_max_3:0: {}
      output:
        /bert/encoder/layer/0/attention/self/Matmul_1:0: {}
      attr:
        src1_perm: 0,2,1,3
        dst_perm: 0,2,1,3
        output_dtype: u8
        reshape: -1,48
    /bert/encoder/layer/0/attention/output/dense/InnerProduct:
      type: InnerProduct
      input:
        /bert/encoder/layer/0/attention/self/Matmul_1:0: {}
        bert.encoder.layer.0.attention.output.dense.weight:0: {}
        bert.encoder.layer.0.attention.output.dense.bias:0: {}
        /bert/embeddings/LayerNorm/LayerNorm:0: {}
        linear_3_min:0: {}
        linear_3_max:0: {}
        linear_3.weight_min:0: {}
        linear_3.weight_max:0: {}
        linear_3_min_1:0: {}
        linear_3_max_1:0: {}
      output:
        /bert/encoder/layer/0/attention/output/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /bert/encoder/layer/0/attention/output/LayerNorm/LayerNorm:
      type: LayerNorm
      input:
        /bert/encoder/layer/0/attention/output/dense/InnerProduct:0: {}
        bert.encoder.layer.0.attention.output.LayerNorm.weight:0: {}
        bert.encoder.layer.0.attention.output.LayerNorm.bias:0: {}
      output:
        /bert/encoder/layer/0/attention/output/LayerNorm/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    /bert/encoder/layer/0/attention/output/LayerNorm/LayerNorm_1:
      type: LayerNorm
      input:
        /bert/encoder/layer/0/attention/output/dense/InnerProduct:0: {}
        bert.encoder.layer.0.attention.output.LayerNorm.weight_1:0: {}
        bert.encoder.layer.0.attention.output.LayerNorm.bias_1:0: {}
      output:
        /bert/encoder/layer/0/attention/output/LayerNorm/LayerNorm_1:0: {}
      attr:
        epsilon: 1.0e-12
    /bert/encoder/layer/0/attention/output/LayerNorm/Quantize:
      type: Quantize
      input:
        /bert/encoder/layer/0/attention/output/LayerNorm/LayerNorm_1:0: {}
        layer_norm_1.smoothed.norm_min:0: {}
        layer_norm_1.smoothed.norm_max:0: {}
      output:
        /bert/encoder/layer/0/attention/output/LayerNorm/Quantize:0: {}
      attr:
        output_dtype: u8
    /bert/encoder/layer/0/intermediate/dense/InnerProduct:
      type: InnerProduct
      input:
        /bert/encoder/layer/0/attention/output/LayerNorm/Quantize:0: {}
        bert.encoder.layer.0.intermediate.dense.weight:0: {}
        bert.encoder.layer.0.intermediate.dense.bias:0: {}
        linear_4_min:0: {}
        linear_4_max:0: {}
        linear_4.weight_min:0: {}
        linear_4.weight_max:0: {}
        linear_4_min_1:0: {}
        linear_4_max_1:0: {}
      output:
        /bert/encoder/layer/0/intermediate/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: gelu_tanh
        output_dtype: u8
    /bert/encoder/layer/0/output/dense/InnerProduct:
      type: InnerProduct
      input:
        /bert/encoder/layer/0/intermediate/dense/InnerProduct:0: {}
        bert.encoder.layer.0.output.dense.weight:0: {}
        bert.encoder.layer.0.output.dense.bias:0: {}
        /bert/encoder/layer/0/attention/output/LayerNorm/LayerNorm:0: {}
        linear_5_min:0: {}
        linear_5_max:0: {}
        linear_5.weight_min:0: {}
        linear_5.weight_max:0: {}
        linear_5_min_1:0: {}
        linear_5_max_1:0: {}
      output:
        /bert/encoder/layer/0/output/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /bert/encoder/layer/0/output/LayerNorm/LayerNorm:
      type: LayerNorm
      input:
        /bert/encoder/layer/0/output/dense/InnerProduct:0: {}
        bert.encoder.layer.0.output.LayerNorm.weight:0: {}
        bert.encoder.layer.0.output.LayerNorm.bias:0: {}
      output:
        /bert/encoder/layer/0/output/LayerNorm/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    /bert/encoder/layer/0/output/LayerNorm/LayerNorm_1:
      type: LayerNorm
      input:
        /bert/encoder/layer/0/output/dense/InnerProduct:0: {}
        bert.encoder.layer.0.output.LayerNorm.weight_1:0: {}
        bert.encoder.layer.0.output.LayerNorm.bias_1:0: {}
      output:
        /bert/encoder/layer/0/output/LayerNorm/LayerNorm_1:0: {}
      attr:
        epsilon: 1.0e-12
    /bert/encoder/layer/0/output/LayerNorm/Quantize:
      type: Quantize
      input:
        /bert/encoder/layer/0/output/LayerNorm/LayerNorm_1:0: {}
        layer_norm_2.smoothed.norm_min:0: {}
        layer_norm_2.smoothed.norm_max:0: {}
      output:
        /bert/encoder/layer/0/output/LayerNorm/Quantize:0: {}
      attr:
        output_dtype: u8
    /bert/encoder/layer/1/attention/self/query/InnerProduct:
      type: InnerProduct
      input:
        /bert/encoder/layer/0/output/LayerNorm/Quantize:0: {}
        bert.encoder.layer.1.attention.self.query.weight:0: {}
        bert.encoder.layer.1.attention.self.query.bias:0: {}
        linear_6_min:0: {}
        linear_6_max:0: {}
        linear_6.weight_min:0: {}
        linear_6.weight_max:0: {}
        linear_6_min_1:0: {}
        linear_6_max_1:0: {}
        input_ids:0: {}
      output:
        /bert/encoder/layer/1/attention/self/query/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /bert/encoder/layer/1/attention/self/key/InnerProduct:
      type: InnerProduct
      input:
        /bert/encoder/layer/0/output/LayerNorm/Quantize:0: {}
        bert.encoder.layer.1.attention.self.key.weight:0: {}
        bert.encoder.layer.1.attention.self.key.bias:0: {}
        linear_7_min:0: {}
        linear_7_max:0: {}
        linear_7.weight_min:0: {}
        linear_7.weight_max:0: {}
        linear_7_min_1:0: {}
        linear_7_max_1:0: {}
        input_ids:0: {}
      output:
        /bert/encoder/layer/1/attention/self/key/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /bert/encoder/layer/1/attention/self/value/InnerProduct:
      type: InnerProduct
      input:
        /bert/encoder/layer/0/output/LayerNorm/Quantize:0: {}
        bert.encoder.layer.1.attention.self.value.weight:0: {}
        bert.encoder.layer.1.attention.self.value.bias:0: {}
        linear_8_min:0: {}
        linear_8_max:0: {}
        linear_8.weight_min:0: {}
        linear_8.weight_max:0: {}
        linear_8_min_1:0: {}
        linear_8_max_1:0: {}
        input_ids:0: {}
      output:
        /bert/encoder/layer/1/attention/self/value/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        output_dtype: s8
        reshape: -1,-1,3,16
        reshape_dims: '0'
    /bert/encoder/layer/1/attention/self/Matmul:
      type: Matmul
      input:
        /bert/encoder/layer/1/attention/self/query/InnerProduct:0: {}
        /bert/encoder/layer/1/attention/self/key/InnerProduct:0: {}
        padding_sequence:0: {}
      output:
        /bert/encoder/layer/1/attention/self/Matmul:0: {}
      attr:
        src0_perm: 0,2,1,3
        src1_perm: 0,2,3,1
        output_scale: 0.25
        format_any: false
        append_op: binary_add
    /bert/encoder/layer/1/attention/self/Softmax:
      type: Softmax
      input:
        /bert/encoder/layer/1/attention/self/Matmul:0: {}
        scaled_dot_product_attention_1.attention_min:0: {}
        scaled_dot_product_attention_1.attention_max:0: {}
      output:
        /bert/encoder/layer/1/attention/self/Softmax:0: {}
      attr:
        output_dtype: u8
    /bert/encoder/layer/1/attention/self/Matmul_1:
      type: Matmul
      input:
        /bert/encoder/layer/1/attention/self/Softmax:0: {}
        /bert/encoder/layer/1/attention/self/value/InnerProduct:0: {}
        scaled_dot_product_attention_1.attention_min_1:0: {}
        scaled_dot_product_attention_1.attention_max_1:0: {}
        scaled_dot_product_attention_1.attention_min_2:0: {}
        scaled_dot_product_attention_1.attention_max_2:0: {}
        scaled_dot_product_attention_1.attention_min_3:0: {}
        scaled_dot_product_attention_1.attention_max_3:0: {}
      output:
        /bert/encoder/layer/1/attention/self/Matmul_1:0: {}
      attr:
        src1_perm: 0,2,1,3
        dst_perm: 0,2,1,3
        output_dtype: u8
        reshape: -1,48
    /bert/encoder/layer/1/attention/output/dense/InnerProduct:
      type: InnerProduct
      input:
        /bert/encoder/layer/1/attention/self/Matmul_1:0: {}
        bert.encoder.layer.1.attention.output.dense.weight:0: {}
        bert.encoder.layer.1.attention.output.dense.bias:0: {}
        /bert/encoder/layer/0/output/LayerNorm/LayerNorm:0: {}
        linear_9_min:0: {}
        linear_9_max:0: {}
        linear_9.weight_min:0: {}
        linear_9.weight_max:0: {}
        linear_9_min_1:0: {}
        linear_9_max_1:0: {}
      output:
        /bert/encoder/layer/1/attention/output/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /bert/encoder/layer/1/attention/output/LayerNorm/LayerNorm:
      type: LayerNorm
      input:
        /bert/encoder/layer/1/attention/output/dense/InnerProduct:0: {}
        bert.encoder.layer.1.attention.output.LayerNorm.weight:0: {}
        bert.encoder.layer.1.attention.output.LayerNorm.bias:0: {}
      output:
        /bert/encoder/layer/1/attention/output/LayerNorm/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    /bert/encoder/layer/1/attention/output/LayerNorm/LayerNorm_1:
      type: LayerNorm
      input:
        /bert/encoder/layer/1/attention/output/dense/InnerProduct:0: {}
        bert.encoder.layer.1.attention.output.LayerNorm.weight_1:0: {}
        bert.encoder.layer.1.attention.output.LayerNorm.bias_1:0: {}
      output:
        /bert/encoder/layer/1/attention/output/LayerNorm/LayerNorm_1:0: {}
      attr:
        epsilon: 1.0e-12
    /bert/encoder/layer/1/attention/output/LayerNorm/Quantize:
      type: Quantize
      input:
        /bert/encoder/layer/1/attention/output/LayerNorm/LayerNorm_1:0: {}
        layer_norm_3.smoothed.norm_min:0: {}
        layer_norm_3.smoothed.norm_max:0: {}
      output:
        /bert/encoder/layer/1/attention/output/LayerNorm/Quantize:0: {}
      attr:
        output_dtype: u8
    /bert/encoder/layer/1/intermediate/dense/InnerProduct:
      type: InnerProduct
      input:
        /bert/encoder/layer/1/attention/output/LayerNorm/Quantize:0: {}
        bert.encoder.layer.1.intermediate.dense.weight:0: {}
        bert.encoder.layer.1.intermediate.dense.bias:0: {}
        linear_10_min:0: {}
        linear_10_max:0: {}
        linear_10.weight_min:0: {}
        linear_10.weight_max:0: {}
        linear_10_min_1:0: {}
        linear_10_max_1:0: {}
      output:
        /bert/encoder/layer/1/intermediate/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: gelu_tanh
        output_dtype: u8
    /bert/encoder/layer/1/output/dense/InnerProduct:
      type: InnerProduct
      input:
        /bert/encoder/layer/1/intermediate/dense/InnerProduct:0: {}
        bert.encoder.layer.1.output.dense.weight:0: {}
        bert.encoder.layer.1.output.dense.bias:0: {}
        /bert/encoder/layer/1/attention/output/LayerNorm/LayerNorm:0: {}
        linear_11_min:0: {}
        linear_11_max:0: {}
        linear_11.weight_min:0: {}
        linear_11.weight_max:0: {}
        linear_11_min_1:0: {}
        linear_11_max_1:0: {}
      output:
        /bert/encoder/layer/1/output/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /bert/encoder/layer/1/output/LayerNorm/LayerNorm:
      type: LayerNorm
      input:
        /bert/encoder/layer/1/output/dense/InnerProduct:0: {}
        bert.encoder.layer.1.output.LayerNorm.weight:0: {}
        bert.encoder.layer.1.output.LayerNorm.bias:0: {}
      output:
        /bert/encoder/layer/1/output/LayerNorm/LayerNorm:0: {}
      attr:
        epsilon: 1.0e-12
    /bert/pooler/Reshape:
      type: Reshape
      input:
        /bert/encoder/layer/1/output/LayerNorm/LayerNorm:0: {}
        input_ids:0: {}
      output:
        /bert/pooler/Reshape:0: {}
      attr:
        dst_shape: -1,-1,48
        dims: 0,1
    /bert/pooler/Gather:
      type: Gather
      input:
        select.column:0: {}
        /bert/pooler/Reshape:0: {}
      output:
        /bert/pooler/Gather:0: {}
      attr:
        axis: 0
        batch_dims: 1
    /bert/pooler/Reshape_1:
      type: Reshape
      input:
        /bert/pooler/Gather:0: {}
      output:
        /bert/pooler/Reshape_1:0: {}
      attr:
        dst_shape: -1,48
    /bert/pooler/Quantize:
      type: Quantize
      input:
        /bert/pooler/Reshape_1:0: {}
        select_min:0: {}
        select_max:0: {}
      output:
        /bert/pooler/Quantize:0: {}
      attr:
        output_dtype: u8
    /bert/pooler/dense/InnerProduct:
      type: InnerProduct
      input:
        /bert/pooler/Quantize:0: {}
        bert.pooler.dense.weight:0: {}
        bert.pooler.dense.bias:0: {}
        linear_12_min:0: {}
        linear_12_max:0: {}
        linear_12.weight_min:0: {}
        linear_12.weight_max:0: {}
        linear_12_min_1:0: {}
        linear_12_max_1:0: {}
      output:
        /bert/pooler/dense/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
        append_op: tanh
    /classifier/InnerProduct:
      type: InnerProduct
      input:
        /bert/pooler/dense/InnerProduct:0: {}
        classifier.weight:0: {}
        classifier.bias:0: {}
      output:
        /classifier/InnerProduct:0: {}
      attr:
        src1_perm: 1,0
    logits:
      type: Reshape
      input:
        /classifier/InnerProduct:0: {}
        input_ids:0: {}
      output:
        logits:0: {}
      attr:
        dst_shape: -1,2
        dims: '0'
    output_data:
      type: Output
      input:
        logits:0: {}
