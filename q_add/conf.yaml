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
        mask:
          dtype: int32
          shape:
          - -1
          - -1
        seg:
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
        xql:
          dtype: fp32
          shape:
          - 1
          location:
          - 16387
          - 4
        xqh:
          dtype: fp32
          shape:
          - 1
          location:
          - 16391
          - 4
        q_l:
          dtype: fp32
          shape:
          - 1
          location:
          - 16395
          - 4
        q_h:
          dtype: fp32
          shape:
          - 1
          location:
          - 16399
          - 4
        q_wl:
          dtype: fp32
          shape:
          - 32
          location:
          - 16403
          - 128
        q_wh:
          dtype: fp32
          shape:
          - 32
          location:
          - 16531
          - 128
        q_W:
          dtype: s8
          shape:
          - 32
          - 32
          location:
          - 16659
          - 1024
        q_B:
          dtype: fp32
          shape:
          - 32
          location:
          - 17683
          - 128
        k_l:
          dtype: fp32
          shape:
          - 1
          location:
          - 17811
          - 4
        k_h:
          dtype: fp32
          shape:
          - 1
          location:
          - 17815
          - 4
        k_wl:
          dtype: fp32
          shape:
          - 32
          location:
          - 17819
          - 128
        k_wh:
          dtype: fp32
          shape:
          - 32
          location:
          - 17947
          - 128
        k_W:
          dtype: s8
          shape:
          - 32
          - 32
          location:
          - 18075
          - 1024
        k_B:
          dtype: fp32
          shape:
          - 32
          location:
          - 19099
          - 128
        v_l:
          dtype: fp32
          shape:
          - 1
          location:
          - 19227
          - 4
        v_h:
          dtype: fp32
          shape:
          - 1
          location:
          - 19231
          - 4
        v_wl:
          dtype: fp32
          shape:
          - 32
          location:
          - 19235
          - 128
        v_wh:
          dtype: fp32
          shape:
          - 32
          location:
          - 19363
          - 128
        v_W:
          dtype: s8
          shape:
          - 32
          - 32
          location:
          - 19491
          - 1024
        v_B:
          dtype: fp32
          shape:
          - 32
          location:
          - 20515
          - 128
        scl:
          dtype: fp32
          shape:
          - 1
          location:
          - 20643
          - 4
        sch:
          dtype: fp32
          shape:
          - 1
          location:
          - 20647
          - 4
        prl:
          dtype: fp32
          shape:
          - 1
          location:
          - 20651
          - 4
        prh:
          dtype: fp32
          shape:
          - 1
          location:
          - 20655
          - 4
        cl:
          dtype: fp32
          shape:
          - 1
          location:
          - 20659
          - 4
        ch:
          dtype: fp32
          shape:
          - 1
          location:
          - 20663
          - 4
        ol:
          dtype: fp32
          shape:
          - 1
          location:
          - 20667
          - 4
        oh:
          dtype: fp32
          shape:
          - 1
          location:
          - 20671
          - 4
        owl:
          dtype: fp32
          shape:
          - 32
          location:
          - 20675
          - 128
        owh:
          dtype: fp32
          shape:
          - 32
          location:
          - 20803
          - 128
        oW:
          dtype: s8
          shape:
          - 32
          - 32
          location:
          - 20931
          - 1024
        oB:
          dtype: fp32
          shape:
          - 32
          location:
          - 21955
          - 128
        x2g:
          dtype: fp32
          shape:
          - 32
          location:
          - 22083
          - 128
        x2b:
          dtype: fp32
          shape:
          - 32
          location:
          - 22211
          - 128
        x2ql:
          dtype: fp32
          shape:
          - 1
          location:
          - 22339
          - 4
        x2qh:
          dtype: fp32
          shape:
          - 1
          location:
          - 22343
          - 4
        hl:
          dtype: fp32
          shape:
          - 1
          location:
          - 22347
          - 4
        hh:
          dtype: fp32
          shape:
          - 1
          location:
          - 22351
          - 4
        hwl:
          dtype: fp32
          shape:
          - 64
          location:
          - 22355
          - 256
        hwh:
          dtype: fp32
          shape:
          - 64
          location:
          - 22611
          - 256
        hW:
          dtype: s8
          shape:
          - 32
          - 64
          location:
          - 22867
          - 2048
        hB:
          dtype: fp32
          shape:
          - 64
          location:
          - 24915
          - 256
        o2l:
          dtype: fp32
          shape:
          - 1
          location:
          - 25171
          - 4
        o2h:
          dtype: fp32
          shape:
          - 1
          location:
          - 25175
          - 4
        o2wl:
          dtype: fp32
          shape:
          - 32
          location:
          - 25179
          - 128
        o2wh:
          dtype: fp32
          shape:
          - 32
          location:
          - 25307
          - 128
        o2W:
          dtype: s8
          shape:
          - 64
          - 32
          location:
          - 25435
          - 2048
        o2B:
          dtype: fp32
          shape:
          - 32
          location:
          - 27483
          - 128
        x3g:
          dtype: fp32
          shape:
          - 32
          location:
          - 27611
          - 128
        x3b:
          dtype: fp32
          shape:
          - 32
          location:
          - 27739
          - 128
        f2ql:
          dtype: fp32
          shape:
          - 1
          location:
          - 27867
          - 4
        f2qh:
          dtype: fp32
          shape:
          - 1
          location:
          - 27871
          - 4
        pol:
          dtype: fp32
          shape:
          - 1
          location:
          - 27875
          - 4
        poh:
          dtype: fp32
          shape:
          - 1
          location:
          - 27879
          - 4
        powl:
          dtype: fp32
          shape:
          - 32
          location:
          - 27883
          - 128
        powh:
          dtype: fp32
          shape:
          - 32
          location:
          - 28011
          - 128
        poW:
          dtype: s8
          shape:
          - 32
          - 32
          location:
          - 28139
          - 1024
        poB:
          dtype: fp32
          shape:
          - 32
          location:
          - 29163
          - 128
        yl:
          dtype: fp32
          shape:
          - 1
          location:
          - 29291
          - 4
        yh:
          dtype: fp32
          shape:
          - 1
          location:
          - 29295
          - 4
        ywl:
          dtype: fp32
          shape:
          - 3
          location:
          - 29299
          - 12
        ywh:
          dtype: fp32
          shape:
          - 3
          location:
          - 29311
          - 12
        yW:
          dtype: s8
          shape:
          - 32
          - 3
          location:
          - 29323
          - 96
        yB:
          dtype: fp32
          shape:
          - 3
          location:
          - 29419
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
      type: Gather
      input:
        i1: {}
        words: {}
      output:
        w0: {}
      attr:
        axis: 0
        batch_dims: 0
    /block/op5:
      type: Reshape
      input:
        w0: {}
        ids: {}
      output:
        w1: {}
      attr:
        dst_shape: -1,-1,32
        dims: 0,1
    /block/op6:
      type: Reshape
      input:
        w1: {}
        ids: {}
      output:
        w: {}
      attr:
        dst_shape: -1,-1,32
        dims: 0,1
        mul: 1,2
    /block/op7:
      type: Gather
      input:
        s1: {}
        types: {}
      output:
        t0: {}
      attr:
        axis: 0
        batch_dims: 0
    /block/op8:
      type: Reshape
      input:
        t0: {}
        seg: {}
      output:
        t: {}
      attr:
        dst_shape: -1,-1,32
        dims: 0,1
        mul: 1,2
    /block/op9:
      type: Reshape
      input:
        p: {}
      output:
        p2: {}
      attr:
        dst_shape: 1,-1
    /block/op10:
      type: BinaryAdd
      input:
        t: {}
        p2: {}
        w: {}
      output:
        e0: {}
      attr:
        append_op: sum
    /block/op11:
      type: Reshape
      input:
        e0: {}
        ids: {}
      output:
        e1: {}
      attr:
        dst_shape: -1,-1,32
        dims: 0,1
    /block/op12:
      type: Reshape
      input:
        e1: {}
      output:
        e: {}
      attr:
        dst_shape: -1,32
    /block/op13:
      type: LayerNorm
      input:
        e: {}
        xg: {}
        xb: {}
      output:
        x: {}
      attr:
        epsilon: 1.0e-12
    /block/op14:
      type: Quantize
      input:
        x: {}
        xql: {}
        xqh: {}
      output:
        xq: {}
      attr:
        output_dtype: u8
    /block/op15:
      type: InnerProduct
      input:
        xq: {}
        q_W: {}
        q_B: {}
        xql: {}
        xqh: {}
        q_wl: {}
        q_wh: {}
        q_l: {}
        q_h: {}
        ids: {}
      output:
        q_: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,4,8
        reshape_dims: '0'
        output_dtype: s8
    /block/op16:
      type: InnerProduct
      input:
        xq: {}
        k_W: {}
        k_B: {}
        xql: {}
        xqh: {}
        k_wl: {}
        k_wh: {}
        k_l: {}
        k_h: {}
        ids: {}
      output:
        k_: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,4,8
        reshape_dims: '0'
        output_dtype: s8
    /block/op17:
      type: InnerProduct
      input:
        xq: {}
        v_W: {}
        v_B: {}
        xql: {}
        xqh: {}
        v_wl: {}
        v_wh: {}
        v_l: {}
        v_h: {}
        ids: {}
      output:
        v_: {}
      attr:
        src1_perm: 1,0
        reshape: -1,-1,4,8
        reshape_dims: '0'
        output_dtype: s8
    /block/op18:
      type: Matmul
      input:
        q_: {}
        k_: {}
        pad: {}
        q_l: {}
        q_h: {}
        k_l: {}
        k_h: {}
        scl: {}
        sch: {}
      output:
        a: {}
      attr:
        src0_perm: 0,2,1,3
        src1_perm: 0,2,3,1
        output_scale: 0.35
        append_op: binary_add
    /block/op19:
      type: Softmax
      input:
        a: {}
        prl: {}
        prh: {}
      output:
        pr: {}
      attr:
        output_dtype: u8
    /block/op20:
      type: Matmul
      input:
        pr: {}
        v_: {}
        prl: {}
        prh: {}
        v_l: {}
        v_h: {}
        cl: {}
        ch: {}
      output:
        c: {}
      attr:
        src1_perm: 0,2,1,3
        dst_perm: 0,2,1,3
        reshape: -1,32
        output_dtype: u8
    /block/op21:
      type: InnerProduct
      input:
        c: {}
        oW: {}
        oB: {}
        x: {}
        cl: {}
        ch: {}
        owl: {}
        owh: {}
        ol: {}
        oh: {}
      output:
        o: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /block/op22:
      type: LayerNorm
      input:
        o: {}
        x2g: {}
        x2b: {}
      output:
        x2: {}
      attr:
        epsilon: 1.0e-12
    /block/op23:
      type: Quantize
      input:
        x2: {}
        x2ql: {}
        x2qh: {}
      output:
        x2q: {}
      attr:
        output_dtype: u8
    /block/op24:
      type: InnerProduct
      input:
        x2q: {}
        hW: {}
        hB: {}
        x2ql: {}
        x2qh: {}
        hwl: {}
        hwh: {}
        hl: {}
        hh: {}
      output:
        h: {}
      attr:
        src1_perm: 1,0
        append_op: gelu_tanh
        output_dtype: u8
    /block/op25:
      type: InnerProduct
      input:
        h: {}
        o2W: {}
        o2B: {}
        x2: {}
        hl: {}
        hh: {}
        o2wl: {}
        o2wh: {}
        o2l: {}
        o2h: {}
      output:
        o2: {}
      attr:
        src1_perm: 1,0
        append_op: sum
    /block/op26:
      type: LayerNorm
      input:
        o2: {}
        x3g: {}
        x3b: {}
      output:
        x3: {}
      attr:
        epsilon: 1.0e-12
    /block/op27:
      type: Reshape
      input:
        x3: {}
        ids: {}
      output:
        r: {}
      attr:
        dst_shape: -1,-1,32
        dims: 0,1
    /block/op28:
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
    /block/op29:
      type: Reshape
      input:
        f: {}
      output:
        f2: {}
      attr:
        dst_shape: -1,32
    /block/op30:
      type: Quantize
      input:
        f2: {}
        f2ql: {}
        f2qh: {}
      output:
        f2q: {}
      attr:
        output_dtype: u8
    /block/op31:
      type: InnerProduct
      input:
        f2q: {}
        poW: {}
        poB: {}
        f2ql: {}
        f2qh: {}
        powl: {}
        powh: {}
        pol: {}
        poh: {}
      output:
        po: {}
      attr:
        src1_perm: 1,0
        append_op: tanh
        output_dtype: u8
    /block/op32:
      type: InnerProduct
      input:
        po: {}
        yW: {}
        yB: {}
        pol: {}
        poh: {}
        ywl: {}
        ywh: {}
        yl: {}
        yh: {}
      output:
        y: {}
      attr:
        src1_perm: 1,0
    output_data:
      type: Output
      input:
        y: {}
      output: {}
