// Calls Conversation as each line of the standard input says.
import java.io.File
import kotlin.concurrent.thread
import org.json.JSONArray
import org.json.JSONObject
import org.pytorch.executorch.extension.llm.receive
import org.pytorch.executorch.extension.llm.send
import qexport.Conversation

lateinit var chat: Conversation

fun talk(order: JSONObject) {
    val pieces = JSONArray()
    val onText = { piece: String ->
        pieces.put(piece)
        if (pieces.length() == order.optInt("cancel_after")) thread { chat.cancel() }.join()
        if (pieces.length() == order.optInt("throw_after")) throw ArithmeticException("The app's own.")
    }
    val results = order.optJSONArray("results")?.let { all -> List(all.length(), all::getString) }
    val answer = if (results != null) chat.giveToolResults(results, onText) else chat.ask(order.getString("ask"), onText)
    send("text" to answer.text, "ending" to answer.ending.name, "dropped" to answer.droppedTurns, "pieces" to pieces)
}

fun main() {
    for (order in generateSequence(::receive)) {
        try {
            when (order.optString("call")) {
                "open" -> chat = Conversation(File(order.getString("folder")))
                "clear" -> chat.clear()
                "close" -> chat.close()
            }
            if (order.has("call")) send() else talk(order)
        } catch (error: Exception) {
            send("thrown" to "${error.javaClass.simpleName}: ${error.message}")
        }
    }
}
