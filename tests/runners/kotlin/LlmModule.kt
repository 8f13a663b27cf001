// A stand-in with the signatures of ExecuTorch's module. What the native code does is left to tests/support/android_app.py.
package org.pytorch.executorch.extension.llm

import java.io.Closeable
import org.json.JSONObject

interface LlmCallback {
    fun onResult(result: String)

    fun onStats(stats: String) {}

    fun onError(errorCode: Int, message: String) {}
}

private val input = System.`in`.bufferedReader()
private val output = System.out.bufferedWriter()

fun receive(): JSONObject? = input.readLine()?.let(::JSONObject)

fun send(vararg fields: Pair<String, Any>) {
    output.write("${JSONObject(mapOf(*fields))}\n")
    output.flush()
}

private fun native(name: String, vararg arguments: Any): JSONObject {
    send("native" to name, "arguments" to org.json.JSONArray(arguments.toList()))
    return receive()!!
}

class LlmModule(modelType: Int, modulePath: String, tokenizerPath: String, temperature: Float) : Closeable {
    init {
        native("create", modelType, modulePath, tokenizerPath, temperature)
    }

    fun generate(prompt: String, seqLen: Int, llmCallback: LlmCallback, echo: Boolean) {
        var event = native("generate", prompt, seqLen, echo)
        try {
            while (event.has("piece")) {
                llmCallback.onResult(event.getString("piece"))
                event = native("advance")
            }
        } catch (error: Exception) { // the JNI layer reports a callback's exception as Error::Internal
            event = JSONObject().put("error", 1)
        }
        if (event.has("error")) {
            llmCallback.onError(event.getInt("error"), "generate() failed")
            throw RuntimeException("Failed to generate")
        }
        llmCallback.onStats(event.getString("stats"))
    }

    fun stop() {
        native("stop")
    }

    fun resetContext() {
        native("reset")
    }

    override fun close() {
        native("close")
    }
}
