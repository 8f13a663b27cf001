# Lines that logs hold, as regular expressions that stay within one line. Earlier entries are reported first.
#   patterns: name this cause.
#   hints:    are shared with other causes, and count only if no fault's pattern is in the log.
#   only_with: must be in the log as well.
#   effect_of: entries that make this line appear. If one of them is in the log, this one is not reported.
# An entry without a cure is harmless.

# The first context with 1 GB or more, or any with 3 GB or more.
context-too-large:
  patterns:
    - 'available PD for contextId 1 .{0,80}size estimate \d{10}'
    - 'available PD for contextId .{0,80}size estimate ([3-9]\d{9}|\d{11})'
  cause: One context is more than the DSP gives a process, which is 4 GB at most and less on some devices.
  cure: Export with more --shards.

total-too-large:
  patterns: ['available PD for contextId ([2-9]|\d\d+) .{0,80}size estimate ([12]\d{9}|\d{1,9})\b']
  cause: This context is within the limit, but those loaded before it have used up the DSP's memory.
  cure: &less-memory >-
    Export with fewer bits, a shorter --context or a smaller model, and unload other models. Before HTP V73,
    --layout generic halves the weights, as does --mode kv, which Android's stock module cannot load.
    More shards do not help.

dsp-memory:
  patterns:
    - 'fastrpc memory map for fd.{0,100}failed'
    - 'Failed to map weights buffer to device'
    - 'Could not map shared weights buffer'
    - 'Failed to find available PD for contextId'
  effect_of: [context-too-large, total-too-large]
  cause: The DSP cannot map more memory. Errors about the skel or an unsigned session that follow are effects of this.
  cure: *less-memory

graph-too-large:
  patterns: ['graph requires estimated allocation of \d+ KB']
  cause: One graph is over the chip's limit, which is 2 GiB up to HTP V69 and on some small chips, and else 3.5 GiB.
  cure: Export with more --shards.

too-large-to-serialize:
  patterns: ['error during serialize: memory usage too large']
  hints: ['[Ee]rr(or)?( [Cc]ode)?[ :=]{1,3}(5007|0x138f)\b']
  effect_of: [graph-too-large]
  cause: QNN's compiler could not write out a context, probably because the model is in too few shards.
  cure: Export with more --shards.

unknown-chip-variant:
  patterns: ['No Snapdragon SO[Cc] detected']
  cause: The QNN runtime on the device does not know this variant of the chip. The export is not at fault.
  cure: Ship a newer QNN runtime. CQ8750S, for one, is reported to need 2.43 or later.

skel-not-found:
  effect_of: &session-failures [context-too-large, total-too-large, dsp-memory, unknown-chip-variant]
  patterns:
    - 'qnn_open( failed)?[ ,:=]{1,3}0x80000406'
    - 'Unable to load lib 0x80000406'
  cause: The DSP did not find QNN's skel library.
  cure: &ship-the-skel >-
    Put the libQnnHtpV*Skel.so for this chip's HTP version on the device, and its folder first in ADSP_LIBRARY_PATH,
    before QNN is loaded. An app must have it as a file, outside the APK.

skel-path:
  effect_of: *session-failures
  patterns: ['qnn_open( failed)?[ ,:=]{1,3}0x80000600']
  cause: The DSP could not open QNN's skel library, probably because ADSP_LIBRARY_PATH does not lead to the shipped one.
  cure: *ship-the-skel

wrong-qnn-libraries:
  effect_of: *session-failures
  patterns: ['[Ll]ib(rary)? id mismatch']
  cause: &mixed-versions The QNN libraries are of different versions, usually because the phone's own were picked up.
  cure: &one-sdk >-
    Point both LD_LIBRARY_PATH and ADSP_LIBRARY_PATH at the libraries that you ship,
    and take all of them from one SDK.

# QNN asks the skel for its version first, so these lines also follow any failure to open it.
skel-version:
  effect_of:
    - context-too-large
    - total-too-large
    - dsp-memory
    - unknown-chip-variant
    - skel-not-found
    - skel-path
    - skel-not-opened
    - wrong-qnn-libraries
    - missing-library
  patterns:
    - 'Failed to retrieve skel build id'
    - 'Error in verify skel version'
  hints: ['[Ee]rr(or)?( [Cc]ode)?[ :=]{1,3}(1008|10010)\b']
  cause: *mixed-versions
  cure: *one-sdk

skel-not-loaded:
  hints: ['Failed to load skel, error: 4000', 'Unable to load Remote symbols 4000', 'loadRemoteSymbols failed with err 4000']
  cause: >-
    Most likely a library is missing from the app or from the folder on the device.
    If all are there, the QNN runtime may not know this variant of the chip.
  cure: >-
    Ship both libQnnHtpV*Stub.so and libQnnHtpV*Skel.so for this chip's HTP version, and in an app declare
    libcdsprpc.so with uses-native-library. Only if that does not help, ship a newer QNN runtime.

other-htp:
  patterns: ['Unsupported HTP arch \d+ from device custom config']
  cause: The file was exported with the --soc of a chip that has another HTP version than this one.
  cure: Export with the --soc that `adb shell getprop ro.soc.model` prints.

newer-htp:
  patterns: ['Request feature arch with value \d+ unsupported']
  hints: ['[Ee]rr(or)?( [Cc]ode)?[ :=]{1,3}5005\b']
  cause: The file was compiled for a newer HTP than this chip has.
  cure: Export with the --soc that `adb shell getprop ro.soc.model` prints.

less-vtcm:
  patterns: ['Request feature vtcm size with value \d+ unsupported']
  cause: The file was compiled for a chip with more on-chip memory (VTCM) than this one has.
  cure: Export with the --soc that `adb shell getprop ro.soc.model` prints.

older-qnn-runtime:
  patterns:
    - 'Using newer context binary on old SDK'
    - 'Unknown QNN BinaryInfo version'
    - 'Qnn API version [\d.]{1,20} is not supported'
  hints:
    - '[Ee]rr(or)?( [Cc]ode)?[ :=]{1,3}(5000|30010)\b'
    - 'Qnn API version [\d.]{1,20} is mismatched'
  cause: The QNN runtime is older than the compiler that made the file.
  cure: >-
    Ship a qnn-runtime at least as new as the version that `qexport inspect` shows.
    For a runtime of 2.47 or later, an export with QNN_SDK_ROOT set to that SDK works too.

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

no-unsigned-session:
  effect_of: *session-failures
  patterns: ['createUnsignedPD.{0,200}not supported']
  hints: ['Failed to load skel, error: 1002']
  cause: The device gave the process no unsigned DSP session.
  cure: >-
    No export setting is known to help. Make sure that ADSP_LIBRARY_PATH holds the skel library,
    then ask the device's maker whether apps may use the DSP.

skel-not-opened:
  effect_of:
    - context-too-large
    - total-too-large
    - dsp-memory
    - unknown-chip-variant
    - skel-not-found
    - skel-path
    - no-unsigned-session
    - wrong-qnn-libraries
  patterns: ['DspTransport\.openSession qnn_open failed']
  cause: The DSP could not open QNN's skel library. It may be missing, or the device may deny this process the DSP.
  cure: *ship-the-skel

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

android-without-qnn:
  patterns: ['Invalid model type category: 4\b']
  cause: The app's ExecuTorch library (AAR) was probably built without QNN, so it does not know model type 4.
  cure: Depend on executorch-android-qnn in place of executorch-android, or build the AAR with EXECUTORCH_BUILD_QNN=ON.

wrong-input-shape:
  patterns:
    - 'Attempted to change the tensor rank'
    - 'Attempted to resize a static tensor'
    - 'ETensor rank is immutable'
  cause: The runner's inputs do not have the file's shapes, so it is the wrong runner, release or layout for this file.
  cure: >-
    `qexport inspect` names the runner and the releases that read the file.
    Use those, or export again with the --layout and --runtime of your runner.

prompt-too-long:
  patterns: ['sequence length exceeded']
  cause: The prompt, with earlier turns, does not fit the sequence length.
  cure: Raise --seq_len up to the file's context, start a new conversation, or export with a longer --context.

prompt-past-prefill:
  patterns: ['The sequence length exceeds the maximum limit']
  cause: The prompt, with earlier turns, is longer than the file's context less its prefill length.
  cure: Shorten the prompt, start a new conversation, or export with a longer --context.

dsp-restart:
  patterns: ['SSR [Dd]etected']
  cause: The DSP restarted during the run. Public reports have not confirmed why.
  cure: No cure is known. Load the model again; if it recurs, try a smaller model or a newer QNN runtime.

dma-failure:
  patterns: ['Dma execution failed']
  cause: A transfer between the CPU and the DSP failed. Public reports have not confirmed why.
  cure: No cure is known. Check the file with `qexport inspect`, and try the bundle's own command.

bad-tokenizer:
  patterns: ['Failed to load tokenizer with']
  cause: The runner cannot read the tokenizer.
  cure: Copy all of the bundle's tokenizer files, and pass the --tokenizer_path of the bundle's command.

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

tokenizer-not-json:
  patterns: ['Error parsing json file']
  effect_of: [bad-tokenizer]
  cause: The runner tries every tokenizer as JSON first, and then as a tiktoken or SentencePiece file.

graph-option-66:
  patterns: ['unexpected GraphHtpSettings option 66']
  cause: QNN's compiler prints this on every compilation, and the result is right.
