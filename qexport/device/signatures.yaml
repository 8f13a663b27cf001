# Lines that logs hold, as regular expressions that stay within one line. Earlier entries are reported first.
#   patterns: name this cause.
#   hints:    are shared with other causes, and count only if no fault's pattern is in the log.
#   only_with: must be in the log as well.
# An entry without a cure is harmless.

wrong-qnn-libraries:
  patterns:
    - 'Failed to retrieve skel build id'
    - 'Error in verify skel version'
    - '[Ll]ib(rary)? id mismatch'
  hints: ['[Ee]rr(or)?( [Cc]ode)?[ :=]{1,3}(1008|10010)\b']
  cause: The QNN libraries are of different versions, usually because the phone's own were picked up.
  cure: >-
    Point both LD_LIBRARY_PATH and ADSP_LIBRARY_PATH at the libraries that you ship,
    and take all of them from one SDK.

newer-htp:
  patterns: ['Request feature arch with value \d+ unsupported']
  hints: ['[Ee]rr(or)?( [Cc]ode)?[ :=]{1,3}5005\b']
  cause: The file was compiled for a newer HTP than this chip has.
  cure: Export with the --soc that `adb shell getprop ro.soc.model` prints.

older-qnn-runtime:
  patterns: ['Using newer context binary on old SDK']
  hints: ['[Ee]rr(or)?( [Cc]ode)?[ :=]{1,3}5000\b']
  cause: The QNN runtime is older than the compiler that made the file.
  cure: >-
    Ship a qnn-runtime at least as new as the version that `qexport inspect` shows,
    or export with QNN_SDK_ROOT set to the older SDK.

no-prefill-method:
  patterns: ['No method named .prefill_forward.']
  cause: The runner is in hybrid mode, and the file has no prefill method. It is a kv file, or not for this runner.
  cure: >-
    Use the command in the bundle's README, which has --eval_mode 0 for a kv file.
    The stock Android module needs an export with --mode hybrid.

no-decode-method:
  patterns: ['No method named .kv_forward.']
  cause: The file is not one for qnn_llama_runner, since it has no kv_forward method.
  cure: Check the file with `qexport inspect`, and use the model.pte and the command of a bundle.

generic-runner:
  patterns: ['No method named .forward.']
  cause: The file was given to ExecuTorch's generic LLM runner, which calls a method that QNN files do not have.
  cure: Use qnn_llama_runner. On Android, create LlmModule with model type 4.

context-too-large:
  patterns: ['Failed to find available PD for contextId']
  cause: A context is over the DSP's memory limit, which is 4 GB, and on V68 2 GiB for a graph.
  cure: Export with more --shards, a recipe with fewer bits, or a shorter --context.

no-unsigned-session:
  patterns: ['createUnsignedPD.{0,200}not supported']
  hints: ['Failed to load skel, error: 1002']
  cause: The device gave the process no unsigned DSP session.
  cure: >-
    No export setting is known to help. Make sure that ADSP_LIBRARY_PATH holds the skel library,
    then ask the device's maker whether apps may use the DSP.

skel-not-found:
  hints: ['DspTransport\.openSession qnn_open failed']
  cause: The DSP could not open QNN's skel library.
  cure: Point ADSP_LIBRARY_PATH at the folder with the libQnnHtpV*Skel.so for this chip's HTP version.

wide-cache-on-old-htp:
  patterns: ['has incorrect Value 6[89], expected >= 73']
  cause: The graph has a 16-bit cache or 16-bit weights, which need HTP V73 or later.
  cure: "Export with an 8-bit cache (`kv_bits: 8`), as the default recipe of this chip does."

missing-library:
  patterns:
    - 'Cannot Open QNN library'
    - 'library "lib(Qnn\w{1,40}|qnn_executorch_backend|cdsprpc)\.so" not found'
  cause: A library that the runner needs was not found.
  cure: >-
    Put it in the folder that LD_LIBRARY_PATH names. For libcdsprpc.so, which is the phone's own,
    declare it in the app's manifest with uses-native-library.

no-qnn-backend:
  patterns: ['Backend QnnBackend is not registered']
  cause: This ExecuTorch runtime was built without the QNN backend.
  cure: Depend on executorch-android-qnn, or build with EXECUTORCH_BUILD_QNN=ON.

prompt-too-long:
  patterns: ['sequence length exceeded']
  cause: The prompt, with earlier turns, does not fit the sequence length.
  cure: Raise --seq_len up to the file's context, start a new conversation, or export with a longer --context.

bad-tokenizer:
  patterns: ['Failed to load tokenizer with']
  cause: The runner cannot read the tokenizer.
  cure: Copy all of the bundle's tokenizer files, and pass their folder as --tokenizer_path.

shared-weights-on-emulator:
  patterns: ["Shared weights buffer isn't supported on this platform"]
  cause: The x86 emulator cannot load a file whose methods share their weights.
  cure: Use `qexport verify`, or export with --emulator.

android-error-18:
  hints: ['Error [Cc]ode:? {0,3}(18|0x12)\b']
  cause: >-
    ExecuTorch reports an invalid argument. It has been seen with files from the generic export_llm path;
    the cause is not confirmed.
  cure: Check the file with `qexport inspect`, and that the app uses model type 4.

context-header:
  patterns: ['expected magic number: 0x5678abcd but get: 0x2000000\b']
  cause: ExecuTorch looks for its own header first, and then reads the data as a plain QNN context.

regex-fallback:
  patterns: ['invalid perl operator']
  only_with: 'PCRE2|[Pp]cre2'
  cause: RE2 lacks the lookahead in the tokenizer's pattern, and PCRE2 takes over.

graph-option-66:
  patterns: ['unexpected GraphHtpSettings option 66']
  cause: QNN's compiler prints this on every compilation, and the result is right.
