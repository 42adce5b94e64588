model:
  name: model
  operator:
    input_data:
      type: Input
      output:
        ids:
          dtype: int32
          shape:
          - -1
          - -1
        seg:
          dtype: int32
          shape:
          - -1
          - -1
        mask:
          dtype: int32
          shape:
          - -1
          - -1
        words:
          dtype: fp32
          shape:
          - 60
          - 32
          location:
          - 3
          - 7680
        pos:
          dtype: fp32
          shape:
          - 64
          - 32
          location:
          - 7683
          - 8192
        types:
          dtype: fp32
          shape:
          - 2
          - 32
          location:
          - 15875
          - 256
        xg:
          dtype: fp32
          shape:
          - 32
          location:
          - 16131
          - 128
        xb:
          dtype: fp32
          shape:
          - 32
          location:
          - 16259
          - 128
        q_W:
          dtype: fp32
          shape:
          - 32
          - 32
          location:
          - 16387
          - 4096
        q_B:
          dtype: fp32
          shape:
          - 32
          location:
          - 20483
          - 128
        k_W:
          dtype: fp32
          shape:
          - 32
          - 32
          location:
          - 20611
          - 4096
        k_B:
          dtype: fp32
          shape:
          - 32
          location:
          - 24707
          - 128
        v_W:
          dtype: fp32
          shape:
          - 32
          - 32
          location:
          - 24835
          - 4096
        v_B:
          dtype: fp32
          shape:
          - 32
          location:
          - 28931
          - 128
        oW:
          dtype: fp32
          shape:
          - 32
          - 32
          location:
          - 29059
          - 4096
        oB:
          dtype: fp32
          shape:
          - 32
          location:
          - 33155
          - 128
        x2g:
          dtype: fp32
          shape:
          - 32
          location:
          - 33283
          - 128
        x2b:
          dtype: fp32
          shape:
          - 32
          location:
          - 33411
          - 128
        hW:
          dtype: fp32
          shape:
          - 32
          - 64
          location:
          - 33539
          - 8192
        hB:
          dtype: fp32
          shape:
          - 64
          location:
          - 41731
          - 256
        o2W:
          dtype: fp32
          shape:
          - 64
          - 32
          location:
          - 41987
          - 8192
        o2B:
          dtype: fp32
          shape:
          - 32
          location:
          - 50179
          - 128
        x3g:
          dtype: fp32
          shape:
          - 32
          location:
          - 50307
          - 128
        x3b:
          dtype: fp32
          shape:
          - 32
          location:
          - 50435
          - 128
        poW:
          dtype: fp32
          shape:
          - 32
          - 32
          location:
          - 50563
          - 4096
        poB:
          dtype: fp32
          shape:
          - 32
          location:
          - 54659
          - 128
        yW:
          dtype: fp32
          shape:
          - 32
          - 3
          location:
          - 54787
          - 384
        yB:
          dtype: fp32
          shape:
          - 3
          location:
          - 55171
          - 12
    /block/op0:
      type: PaddingSequence
      input:
        mask: {}
      output:
        pad: {}
      attr:
        dst_shape: -1,4,0,-1
        dims: 1
    /block/op1:
      type: Reshape
      input:
        ids: {}
      output:
        i1: {}
      attr:
        dst_shape: -1
    /block/op2:
      type: Reshape
      input:
        seg: {}
      output:
        s1: {}
      attr:
        dst_shape: -1
    /block/op3:
      type: Reshape
      input:
        pos: {}
        ids: {}
      output:
        p: {}
      attr:
        dst_shape: 1,-1,32
        dims: 1
    /block/op4:
      type: Reshape
      input:
        p: {}
      output:
        p2: {}
      attr:
        dst_shape: 1,-1
    /block/op5:
      type: Gather
      input:
        s1: {}
        types: {}
        p2: {}
        seg: {}
      output:
        t: {}
      attr:
        axis: 0
        batch_dims: 0
        append_op: binary_add
        reshape: -1,-1,32
        reshape_dims: 0,1
        mul: 1,2
    /block/op6:
      type: Gather
      input:
        i1: {}
        words: {}
        t: {}
        ids: {}
      output:
        e: {}
      attr:
        axis: 0
        batch_dims: 0
        append_op: binary_add
        reshape: -1,-1,32
        reshape_dims: 0,1
        mul: 1,2
    /block/op7:
      type: LayerNorm
      input:
        e: {}
        xg: {}
        xb: {}
      output:
        x: {}
      attr:
        epsilon: 1.0e-12
    /block/op8:
      type: InnerProduct
      input:
        x: {}
        q_W: {}
        q_B: {}
        ids: {}
      output:
        q_: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,4,8
        reshape_dims: '0'
    /block/op9:
      type: InnerProduct
      input:
        x: {}
        k_W: {}
        k_B: {}
        ids: {}
      output:
        k_: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,4,8
        reshape_dims: '0'
    /block/op10:
      type: InnerProduct
      input:
        x: {}
        v_W: {}
        v_B: {}
        ids: {}
      output:
        v_: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,4,8
        reshape_dims: '0'
    /block/op11:
      type: Matmul
      input:
        q_: {}
        k_: {}
        pad: {}
      output:
        a: {}
      attr:
        src0_perm: 0,2,1,3
        src1_perm: 0,2,3,1
        output_scale: 0.35
        append_op: binary_add
    /block/op12:
      type: Softmax
      input:
        a: {}
      output:
        pr: {}
    /block/op13:
      type: Matmul
      input:
        pr: {}
        v_: {}
      output:
        c: {}
      attr:
        src1_perm: 0,2,1,3
        dst_perm: 0,2,1,3
        reshape: -1,32
    /block/op14:
      type: InnerProduct
      input:
        c: {}
        oW: {}
        oB: {}
        x: {}
      output:
        o: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /block/op15:
      type: LayerNorm
      input:
        o: {}
        x2g: {}
        x2b: {}
      output:
        x2: {}
      attr:
        epsilon: 1.0e-12
    /block/op16:
      type: InnerProduct
      input:
        x2: {}
        hW: {}
        hB: {}
      output:
        h: {}
      attr:
        src1_perm: 1,0
        append_op: gelu_tanh
    /block/op17:
      type: InnerProduct
      input:
        h: {}
        o2W: {}
        o2B: {}
        x2: {}
      output:
        o2: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /block/op18:
      type: LayerNorm
      input:
        o2: {}
        x3g: {}
        x3b: {}
      output:
        x3: {}
      attr:
        epsilon: 1.0e-12
    /block/op19:
      type: Reshape
      input:
        x3: {}
        ids: {}
      output:
        r: {}
      attr:
        dst_shape: -1,-1,32
        dims: 0,1
    /block/op20:
      type: StridedSlice
      input:
        r: {}
      output:
        f: {}
      attr:
        begin_mask: 5
        ellipsis_mask: 0
        end_mask: 5
        new_axis_mask: 0
        shrink_axis_mask: 0
        begin: 0,0,0
        end: 0,1,0
        strides: 1,1,1
    /block/op21:
      type: Reshape
      input:
        f: {}
      output:
        f2: {}
      attr:
        dst_shape: -1,32
    /block/op22:
      type: InnerProduct
      input:
        f2: {}
        poW: {}
        poB: {}
      output:
        po: {}
      attr:
        src1_perm: 1,0
        append_op: tanh
    /block/op23:
      type: InnerProduct
      input:
        po: {}
        yW: {}
        yB: {}
      output:
        y: {}
      attr:
        src1_perm: 1,0
    output_data:
      type: Output
      input:
        y: {}
      output: {}
